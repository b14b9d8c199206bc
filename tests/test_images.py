import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from rbc_nb.data.images import Scan, find_pictures, read_image, to_square
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_field
from rbc_nb.data.tiff import tiff_picture
from rbc_nb.errors import InputError

ROWS, COLUMNS = np.mgrid[:48, :64]
RGB = np.dstack([120 + 2 * COLUMNS, 90 + 3 * ROWS, 200 - ROWS - COLUMNS]).astype(np.uint8)
GREY = RGB[..., 0]
PICTURE = Image.fromarray(RGB)
FIELD, OTHER_FIELD = (simulate_field(seed=seed, shape=(120, 160), diameter=24, look=Look()).image for seed in (1, 2))


def deep(samples, bits):
    return np.rint(samples / 255 * (2**bits - 1)).astype(np.uint16)


def opaque(samples):
    return np.dstack([samples, np.full(GREY.shape, np.iinfo(samples.dtype).max, samples.dtype)])


def pillow(file_format, mode="RGB", **options):
    return lambda path: PICTURE.convert(mode).save(path, file_format, **options)


def tiff(samples, **options):
    return lambda path: tifffile.imwrite(path, samples, **options)


def png(samples):
    return lambda path: path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(samples)))


def with_thumbnail(path):
    tifffile.imwrite(path, RGB[::4, ::4], subfiletype=1)
    tifffile.imwrite(path, RGB, append=True)


def pyramid(path):
    with tifffile.TiffWriter(path) as file:
        file.write(RGB, subifds=1)
        file.write(RGB[::2, ::2], subfiletype=1)


def pages(*images, below=False):
    """Unflagged pages, one after another or `below` the first."""

    def save(path):
        with tifffile.TiffWriter(path) as file:
            for at, image in enumerate(images):
                file.write(image, subifds=len(images) - 1 if below and not at else None, metadata=None)

    return save


def flagged_preview_first(path):
    with tifffile.TiffWriter(path) as file:
        file.write(RGB[::2, ::2], subifds=1, subfiletype=1)
        file.write(RGB)


def channels(samples, order=(0, 1, 2), *, about=None, **options):
    planes = samples.transpose(2, 0, 1)[list(order)]
    return tiff(planes, photometric="minisblack", metadata={"axes": "CYX", **(about or {})}, **options)


def jpeg_2000(samples, **options):
    return lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(samples, reversible=True, **options))


def heic(*images, **options):
    first, *others = map(Image.fromarray, images)
    return lambda path: first.save(path, "HEIF", save_all=True, append_images=others, quality=95, **options)


YCBCR = np.asarray(PICTURE.convert("YCbCr"))
LUTS = [np.outer(np.eye(3)[primary], np.arange(256)).astype(np.uint8) for primary in (2, 0, 1)]
LOSSLESS = {
    "png": pillow("PNG"),
    "bmp": pillow("BMP"),
    "rgba png": pillow("PNG", "RGBA"),
    "rgba tiff": pillow("TIFF", "RGBA"),
    "cmyk tiff": pillow("TIFF", "CMYK"),
    "lzw": pillow("TIFF", compression="tiff_lzw"),
    "planar": tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "tiled": tiff(RGB, tile=(16, 16), compression="zlib"),
    "big-endian 16-bit tiff": tiff(deep(RGB, 16), byteorder=">"),
    "12-bit tiff": tiff(deep(RGB, 12)),
    "float tiff": tiff(RGB / 255, photometric="rgb"),
    "16-bit png": png(deep(RGB, 16)),
    "12-bit png": png(deep(RGB, 12)),
    "12-bit rgba png": png(opaque(deep(RGB, 12))),
    "8 bits in 16": png(RGB.astype(np.uint16)),
    "thumbnail": with_thumbnail,
    "pyramid": pyramid,
    "unflagged thumbnail": pages(RGB, RGB[::4, ::4]),
    "unflagged thumbnail first": pages(RGB[::8, ::4], RGB),
    "below a thumbnail": pages(RGB[::4, ::4], RGB, below=True),
    "below a flagged preview": flagged_preview_first,
    "bigtiff": tiff(RGB, bigtiff=True),
    "imagej composite": channels(RGB, imagej=True, about={"mode": "composite"}),
    "12-bit imagej composite": channels(deep(RGB, 12), imagej=True),
    "imagej colour tables": channels(RGB, (2, 0, 1), imagej=True, about={"LUTs": LUTS}),
    "imagej rgb stack": channels(RGB, imagej=True, about={"axes": "ZYX", "Labels": ["Red", "Green", "Blue"]}),
    "ome channels": channels(RGB, ome=True),
    "ome colours": channels(RGB, (2, 1, 0), ome=True, about={"Channel": {"Color": [65535, 16711935, -16776961]}}),
    "ome names": channels(opaque(RGB), (3, 0, 1, 2), ome=True, about={"Channel": {"Name": list("ARGB")}}),
    "tifffile's channels": channels(RGB),
    "jpeg 2000": pillow("JPEG2000"),
    "16-bit jpeg 2000": jpeg_2000(deep(RGB, 16)),
    "12-bit jpeg 2000": jpeg_2000(deep(RGB, 12), bitspersample=12),
    "12 bits in 16 in jpeg 2000": jpeg_2000(deep(RGB, 12)),
    "bare jpeg 2000": jpeg_2000(deep(RGB, 12), codecformat="j2k"),
    "aperio's rgb": tiff(RGB, compression=33005, tile=(16, 16)),
}
LOSSY = {
    "jpeg": pillow("JPEG", quality=95),
    "cmyk jpeg": pillow("JPEG", "CMYK", quality=95),
    "jpeg tiff": tiff(RGB, compression="jpeg"),
    "ycbcr tiff": pillow("TIFF", "YCbCr"),
    "heic": pillow("HEIF", quality=95),
    "heic with a preview": heic(RGB, RGB[::2, ::2]),
    "heic after its preview": heic(RGB[::2, ::2], RGB, primary_index=1),
    "heic with a depth map": heic(RGB, GREY[::-2, ::2]),
    "avif": pillow("AVIF", quality=95),
    "webp": pillow("WEBP", quality=95),
    "aperio's ycbcr": tiff(YCBCR, photometric="rgb", compression=33003, tile=(16, 16)),
    "mpo": pillow("MPO", save_all=True, append_images=[PICTURE.resize((16, 12))], quality=95),
    "palette png": lambda path: PICTURE.quantize().save(path, "PNG"),
    "palette tiff": lambda path: PICTURE.quantize().save(path, "TIFF"),
}
GREYS = {
    "png": png(GREY),
    "with opacity": png(opaque(GREY)),
    "16-bit png": png(deep(GREY, 16)),
    "12-bit tiff": tiff(deep(GREY, 12)),
    "12 bits in 16 in jpeg 2000": jpeg_2000(deep(GREY, 12)),
    "white is zero": tiff(255 - GREY, photometric="miniswhite"),
}


@pytest.fixture
def path(tmp_path):
    """A name with a space, another script, and mostly the wrong suffix."""
    return tmp_path / "мазок 1.JPG"


@pytest.mark.parametrize("kind", LOSSLESS | LOSSY)
def test_every_way_of_saving_reads_the_same(kind, path):
    (LOSSLESS | LOSSY)[kind](path)
    image = read_image(path)
    assert (image.dtype, image.shape) == (np.uint8, RGB.shape)
    assert image.flags.writeable and image.flags.c_contiguous
    assert np.abs(image.astype(int) - RGB).mean() <= (0 if kind in LOSSLESS else 3)


@pytest.mark.parametrize("kind", GREYS)
def test_grey_fills_three_channels(kind, path):
    GREYS[kind](path)
    assert np.array_equal(read_image(path), np.dstack([GREY] * 3))


def test_transparency_becomes_white(path):
    rgba = opaque(RGB)
    rgba[:10] = 0
    png(rgba)(path)
    image = read_image(path)
    assert (image[:10] == 255).all() and np.array_equal(image[10:], RGB[10:])


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(file_format, orientation, path):
    picture = PICTURE.copy()
    picture.getexif()[0x0112] = orientation
    picture.save(path, file_format, exif=picture.getexif().tobytes())
    assert np.abs(read_image(path).astype(int) - ImageOps.exif_transpose(picture)).mean() < 3


@pytest.mark.parametrize(
    "save",
    [
        pillow("TIFF", save_all=True, append_images=[PICTURE]),
        pillow("TIFF", save_all=True, append_images=[PICTURE.crop((0, 0, 20, 20))]),
        tiff(np.stack([GREY, GREY]), imagej=True, truncate=True),
        pages(FIELD, OTHER_FIELD[::2, ::2]),
        pages(OTHER_FIELD[::2, ::2], FIELD, below=True),
        heic(FIELD, OTHER_FIELD),
    ],
)
def test_several_pages_are_refused_by_name(save, path):
    save(path)
    with pytest.raises(InputError, match=r"мазок 1\.JPG.*2 pages"):
        read_image(path)


@pytest.mark.parametrize(
    "save",
    [
        channels(RGB, imagej=True, about={"axes": "ZYX"}),
        channels(RGB, ome=True, about={"axes": "TYX"}),
        pages(GREY, GREY, GREY),
    ],
)
def test_three_grey_pictures_are_not_taken_for_colours(save, path):
    save(path)
    with pytest.raises(InputError, match="3 pages"):
        read_image(path)


@pytest.mark.parametrize("save", [pages(FIELD, FIELD[::2, ::2]), pages(FIELD[::3, ::3], FIELD), heic(FIELD, FIELD)])
def test_a_large_preview_is_known_by_its_content(save, path):
    save(path)
    assert np.abs(read_image(path).astype(int) - FIELD).mean() < 2


def test_aperios_subsampled_colour_is_converted_once(path):
    """A tile of Y, Cb, Cr = 150, 110, 160 in 4:2:2, from OpenJPEG's opj_compress."""
    tile = bytes.fromhex(
        "ff4fff51002f000000000010000000100000000000000000000000100000001000000000000000000003070101070201070201ff5200"
        "0c00000001000404040001ff5c00104040484850484850484850484850ff640005000178ff90000a0000000000270001ff93c3e70403"
        "1fc3e70206c7d40204808080808080808080808080ffd9"
    )
    options = {"shape": (16, 16, 3), "dtype": "uint8", "tile": (16, 16), "photometric": "rgb"}
    tifffile.imwrite(path, iter([tile]), compression=33003, **options)
    assert np.abs(read_image(path).astype(int) - (195, 133, 118)).max() <= 1


UNIT = FIELD / 255
DEPTHS = {
    **{f"{bits} bits": deep(FIELD, bits) for bits in (8, 10, 12, 14, 16)},
    "12 bits in 32": deep(FIELD, 12).astype(np.uint32),
    "32 bits": np.rint(UNIT * (2**32 - 1)).astype(np.uint32),
    "signed 8": (FIELD.astype(int) - 128).astype(np.int8),
    "signed 16": (deep(FIELD, 16).astype(int) - 32768).astype(np.int16),
    "12 bits at the bottom of signed 16": (deep(FIELD, 12).astype(int) - 32768).astype(np.int16),
    "12 bits in signed 16": deep(FIELD, 12).astype(np.int16),
    "positive half of signed 16": deep(FIELD, 15).astype(np.int16),
    "floats to 1": UNIT.astype(np.float32),
    "floats to 255": FIELD.astype(np.float32),
    "floats to 4095": UNIT * 4095,
}


@pytest.mark.parametrize("kind", DEPTHS)
@pytest.mark.parametrize("mark", ["none", "hot and dead pixels", "scale bar", "banner"])
def test_nothing_but_the_smear_sets_the_range(kind, mark, path):
    samples = DEPTHS[kind].copy()
    low, high = (
        (-1e9, 65535) if samples.dtype.kind == "f" else (np.iinfo(samples.dtype).min, np.iinfo(samples.dtype).max)
    )
    if mark != "none":
        samples[-1, 5], samples[-2, 9] = high, low
    if mark == "scale bar":
        samples[-20:-12, 100:150] = high
    if mark == "banner":
        samples[-30:] = high
        cv2.putText(ink := np.zeros((30, 160), np.uint8), "10 um", (5, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 255)
        samples[-30:][ink > 127] = low
    tiff(samples, photometric="rgb", tile=(32, 32))(path)
    assert np.array_equal(read_image(path)[:-30], FIELD[:-30])
    with tifffile.TiffFile(path) as file:  # as for a scan
        assert np.array_equal(Scan(path, FIELD.shape, tiff_picture(file).levels())[:50, :], FIELD[:50])


@pytest.mark.parametrize("dimming", [0.3, 0.6, 0.8])
def test_samples_around_zero_are_signed(dimming, path):
    dim = cv2.convertScaleAbs(FIELD, alpha=dimming)
    for samples in (deep(dim, 16) - 32768.0).astype(np.int16), deep(dim, 12).astype(np.int16) - 2048, dim / 127.5 - 1:
        tiff(samples, photometric="rgb")(path)
        assert np.array_equal(read_image(path), dim)


def test_neither_a_dark_surround_nor_clipped_glass_sets_the_range(path):
    surround = np.random.default_rng(0).normal(0, 8, (360, 480, 3)).astype(np.int16)
    surround[:120, :160] = deep(FIELD, 12)
    tiff(surround, photometric="rgb")(path)
    assert np.array_equal(read_image(path)[:120, :160], FIELD)
    bright = cv2.convertScaleAbs(FIELD, alpha=1.4)
    tiff(deep(bright, 12))(path)
    assert np.array_equal(read_image(path), bright)


@pytest.mark.parametrize("white", [0.01, 3, 10, 1e6])
def test_floats_on_an_odd_scale_fill_the_range(white, path):
    samples = UNIT * white
    samples[0, :2] = [[np.nan], [np.inf]]
    tiff(samples, photometric="rgb")(path)
    assert np.abs(read_image(path) / FIELD - 1)[1:].max() < 0.1


@pytest.mark.parametrize(
    "kind", ["jpeg", "png", "16-bit png", "bmp", "lzw", "tiled", "12-bit tiff", "heic", "jpeg 2000", "imagej composite"]
)
@pytest.mark.parametrize("kept", [0, 0.05, 0.7])
def test_a_truncated_file_is_named(kind, kept, path):
    (LOSSLESS | LOSSY)[kind](path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match="мазок 1"):
        read_image(path)


def test_a_missing_file_is_named(path):
    with pytest.raises(InputError, match="мазок 1"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(side, path):
    PICTURE.save(path, "PNG")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(InputError, match="150 megapixels"):
        read_image(path)


def test_find_pictures_passes_over_litter(tmp_path):
    folder = tmp_path / ".inside a hidden folder"
    pictures = ["a.JPG", "b.png/c/d.Tiff", "e.heic", "f.HIF", "g.mpo", "h.btf"]
    for name in [*pictures, "Thumbs.db", "._a.JPG", "notes.txt", ".cache/x.png", "__MACOSX/b/x.jpg"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    assert find_pictures(folder) == [folder / name for name in pictures]


def test_find_pictures_follows_links_but_not_in_circles(tmp_path):
    for name in ("in", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/a.png").touch()
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "in")
    assert find_pictures(tmp_path / "in") == [tmp_path / "in/link/a.png"]


@pytest.mark.parametrize("shape", [(30, 90), (90, 30), (300, 200)])
def test_to_square_keeps_a_square_cell_square(shape):
    image = np.full((*shape, 3), (230, 210, 200), np.uint8)
    image[5:25, 5:25] = 0
    square = to_square(image, 90)
    rows, columns = np.nonzero(square[..., 0] < 115)
    assert square.shape == (90, 90, 3) and abs(np.ptp(rows) - np.ptp(columns)) <= 1
    assert square[-1, -1].tolist() == [230, 210, 200]
