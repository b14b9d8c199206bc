"""Small slides in the formats of scanners, written from a picture."""

import struct

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from rbc_nb.data.images import rescale

TILE = 256
SECRET = "Jane Roe"
LABEL = np.full((TILE, TILE, 3), (0, 255, 0), np.uint8)  # a green that no smear has


def shrunk(image, step):
    return rescale(image, (image.shape[1] // step, image.shape[0] // step))


def jpeg_tiles(image):
    padded = np.pad(image, [(0, -side % TILE) for side in image.shape[:2]] + [(0, 0)], constant_values=255)
    corners = [(y, x) for y in range(0, len(padded), TILE) for x in range(0, padded.shape[1], TILE)]
    return [
        bytes(imagecodecs.jpeg8_encode(padded[y : y + TILE, x : x + TILE].copy(), 95, subsampling="422"))
        for y, x in corners
    ]


def svs(image, path):
    description = f"Aperio Image Library\nsimulated|MPP = 0.25|Patient = {SECRET}"
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(image, tile=(240, 240), compression="jpeg", description=description, metadata=None)
        tiff.write(shrunk(image, 8), description=description, metadata=None)
        tiff.write(shrunk(image, 4), tile=(240, 240), compression="jpeg", description=description, metadata=None)
        for kind, flags in (("label", 1), ("macro", 9)):
            tiff.write(LABEL, subfiletype=flags, description=f"Aperio Image Library\n{kind}", metadata=None)


def ome(image, path, prepare=np.asarray, axes="YXS", photometric="rgb"):
    options = {"tile": (TILE, TILE), "photometric": photometric}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(prepare(image), subifds=2, metadata={"axes": axes, "PhysicalSizeX": 0.25, "Name": SECRET}, **options)
        for step in (2, 4):
            tiff.write(prepare(shrunk(image, step)), subfiletype=1, **options)
        tiff.write(LABEL, metadata={"Name": "label"})


def ome_channels(image, path):
    ome(image, path, lambda level: 16 * np.moveaxis(level, 2, 0).astype(np.uint16), "CYX", "minisblack")


def plain_pyramid(image, path):
    with tifffile.TiffWriter(path) as tiff:
        for step in (1, 2, 4):
            scale = {"resolution": (40_000 / step,) * 2, "resolutionunit": "centimeter"}
            tiff.write(shrunk(image, step), tile=(TILE, TILE), subfiletype=int(step > 1), metadata=None, **scale)


def ndpi(image, path):
    """Each level is one JPEG. The offset of the first directory and of each next one has 64 bits."""
    content, link = bytearray(b"II*\0" + bytes(8)), 4
    for level, lens in ((image, 40), (shrunk(image, 4), 10), (LABEL, -1)):
        jpeg, start = bytes(imagecodecs.jpeg8_encode(level, 95, subsampling="444")), len(content)
        extra = start + len(jpeg)
        content += jpeg + struct.pack("<3H2I", 8, 8, 8, round(1000 * abs(lens)), 1)
        tags = {256: level.shape[1], 257: len(level), 259: 7, 262: 6, 273: start, 277: 3, 278: len(level)}
        tags |= {279: len(jpeg), 296: 3, 65420: 1}
        entries = [(tag, struct.pack("<HHII", tag, 4, 1, value)) for tag, value in tags.items()]
        entries += [(tag, struct.pack("<HHII", tag, 5, 1, extra + 6)) for tag in (282, 283)]
        entries += [(258, struct.pack("<HHII", 258, 3, 3, extra)), (65421, struct.pack("<HHIf", 65421, 11, 1, lens))]
        entries += [(65424, struct.pack("<HHIi", 65424, 9, 1, 0))]  # the plane of focus
        struct.pack_into("<Q", content, link, len(content))
        content += struct.pack("<H", len(entries)) + b"".join(entry for _, entry in sorted(entries))
        link = len(content)
        content += bytes(8 + 4 * len(entries))
    path.write_bytes(content)


def dicom(image, path):
    """A file for each level and for the label. `path` is the largest level's, and is not the first by name."""
    series, levels = uid.generate_uid(), {path.name: (image, 1), "0.dcm": (LABEL, 0), "1.dcm": (shrunk(image, 4), 4)}
    for name, (level, step) in levels.items():
        data, measures, shared = Dataset(), Dataset(), Dataset()
        data.file_meta = FileMetaDataset()
        data.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        measures.PixelSpacing, shared.PixelMeasuresSequence = [0.00025 * step] * 2, [measures]
        data.update(
            {
                "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage,
                "SOPInstanceUID": uid.generate_uid(),
                "SeriesInstanceUID": series,
                "PatientName": SECRET,
                "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME" if step else "LABEL", "NONE"],
                "DimensionOrganizationType": "TILED_FULL",
                "SharedFunctionalGroupsSequence": [shared],
                "TotalPixelMatrixRows": len(level),
                "TotalPixelMatrixColumns": level.shape[1],
                "NumberOfFrames": len(frames := jpeg_tiles(level)),
                "PhotometricInterpretation": "YBR_FULL_422",
                **{"Rows": TILE, "Columns": TILE, "SamplesPerPixel": 3, "PlanarConfiguration": 0},
                **{"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7, "PixelRepresentation": 0},
            }
        )
        data.add_new("PixelData", "OB", encapsulate(frames))
        data.save_as(path.with_name(name), enforce_file_format=True)


UNSCANNED = 2  # tiles to the left of an MRXS slide's picture, and above it


def mrxs(image, path):
    """One level of tiles in a data file, with an index to them and a description."""
    (folder := path.with_suffix("")).mkdir()
    Image.fromarray(LABEL).save(path, "JPEG")
    tiles, (rows, columns) = jpeg_tiles(image), (-(-side // TILE) for side in image.shape[:2])
    across, starts = columns + UNSCANNED, np.cumsum([0, *map(len, tiles)])
    (folder / "Data0000.dat").write_bytes(b"".join(tiles))
    places = [(y + UNSCANNED) * across + x + UNSCANNED for y in range(rows) for x in range(columns)]
    records = np.transpose([places, starts[:-1], np.diff(starts), np.zeros(len(tiles))]).ravel()
    head = b"01.02" + b"0" * 32
    pointers = [len(head) + 8, 0, len(head) + 12, 0, len(head) + 20, len(tiles), 0]
    (folder / "Index.dat").write_bytes(head + np.array([*pointers, *records], "<i4").tobytes())
    (folder / "Slidedat.ini").write_text(f"""[GENERAL]
SLIDE_ID={"0" * 32}
SLIDE_NAME={SECRET}
IMAGENUMBER_X={across}
IMAGENUMBER_Y={rows + UNSCANNED}
OBJECTIVE_MAGNIFICATION=40
[HIERARCHICAL]
INDEXFILE=Index.dat
HIER_COUNT=1
HIER_0_NAME=Slide zoom level
HIER_0_COUNT=1
HIER_0_VAL_0_SECTION=LEVEL_0
NONHIER_COUNT=1
NONHIER_0_NAME=Scan data layer
NONHIER_0_COUNT=1
NONHIER_0_VAL_0=ScanDataLayer_ScanMap
[DATAFILE]
FILE_COUNT=1
FILE_0=Data0000.dat
[LEVEL_0]
IMAGE_CONCAT_FACTOR=0
OVERLAP_X=0
OVERLAP_Y=0
MICROMETER_PER_PIXEL_X=0.25
MICROMETER_PER_PIXEL_Y=0.25
IMAGE_FILL_COLOR_BGR=16777215
IMAGE_FORMAT=JPEG
DIGITIZER_WIDTH={TILE}
DIGITIZER_HEIGHT={TILE}
""")


FORMATS = {
    "a.svs": svs,
    "a.ome.tif": ome,
    "channels.ome.tiff": ome_channels,
    "a.tif": plain_pyramid,
    "a.NDPI": ndpi,
    "a.dcm": dicom,
    "a.mrxs": mrxs,
}
