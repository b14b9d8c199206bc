import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from rbc_nb.data.images import find_pictures, read_image, to_square
from rbc_nb.errors import InputError

ROWS, COLUMNS = np.mgrid[:48, :64]
RGB = np.dstack([120 + 2 * COLUMNS, 90 + 3 * ROWS, 200 - ROWS - COLUMNS]).astype(np.uint8)
GREY = RGB[..., 0]
PICTURE = Image.fromarray(RGB)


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
}
LOSSY = {
    "jpeg": pillow("JPEG", quality=95),
    "cmyk jpeg": pillow("JPEG", "CMYK", quality=95),
    "jpeg tiff": tiff(RGB, compression="jpeg"),
    "ycbcr tiff": pillow("TIFF", "YCbCr"),
    "heic": pillow("HEIF", quality=95),
    "mpo": pillow("MPO", save_all=True, append_images=[PICTURE.resize((16, 12))], quality=95),
    "palette png": lambda path: PICTURE.quantize().save(path, "PNG"),
    "palette tiff": lambda path: PICTURE.quantize().save(path, "TIFF"),
}
GREYS = {
    "png": png(GREY),
    "with opacity": png(opaque(GREY)),
    "16-bit png": png(deep(GREY, 16)),
    "12-bit tiff": tiff(deep(GREY, 12)),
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
    ],
)
def test_several_pages_are_refused_by_name(save, path):
    save(path)
    with pytest.raises(InputError, match=r"мазок 1\.JPG.*2 pages"):
        read_image(path)


@pytest.mark.parametrize("kind", ["jpeg", "png", "16-bit png", "bmp", "lzw", "tiled", "12-bit tiff", "heic"])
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
    pictures = ["a.JPG", "b.png/c/d.Tiff", "e.heic"]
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
