"""Sheets of samples, as spreadsheets save them."""

from pathlib import Path

import openpyxl
import pytest

from rbc_nb.data.inputs import group
from rbc_nb.data.sample_sheet import read_sample_sheet
from rbc_nb.data.sheets import decode
from rbc_nb.errors import InputError

PICTURES = {name: Path("/lab/photos", name) for name in ("p1/a.jpg", "p1/b.jpg", "p2/a.jpg")}
PLAIN = "image,sample\np1/a.jpg,007\np1/b.jpg,NA\np2/a.jpg,Müller\n"
EXPECTED = {"p1/a.jpg": "007", "p1/b.jpg": "NA", "p2/a.jpg": "Müller"}
SAVED = {
    "plain": PLAIN.encode(),
    "semicolons and a mark": PLAIN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
    "plain CSV on Windows": PLAIN.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
    "unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "header case": PLAIN.replace("image,sample", " Image , SAMPLE").encode(),
    "title and empty rows": ("Ward 3; Monday,\n,\n" + PLAIN.replace("\n", "\n,\n\n")).encode(),
    "decimal commas": PLAIN.replace(",", ";1,5;").encode(),
    "windows paths": PLAIN.replace("\np", "\nphotos/P").replace("/", "\\").encode(),
    "accents as macOS spells them": PLAIN.replace("ü", "u\u0308").encode(),
    "short names": PLAIN.replace("p1/b.jpg", "b").encode(),
}


def grouped(sheet):
    return group(PICTURES, listed=read_sample_sheet(sheet, PICTURES).sample_of)


@pytest.mark.parametrize("kind", SAVED)
def test_every_way_of_saving_reads_the_same(kind, tmp_path):
    (tmp_path / "sheet.csv").write_bytes(SAVED[kind])
    assert grouped(tmp_path / "sheet.csv")[0] == EXPECTED


@pytest.mark.parametrize("encoding", ["utf_8", "utf_8_sig", "utf_16", "cp1252"])
def test_any_single_accent_or_sign_is_read_exactly(encoding):
    for sign in bytes(range(128, 256)).decode("cp1252", "ignore"):
        for text in (sign, f"image;sample\r\na;a{sign}b", "image,sample\n" + "a.jpg,1\n" * 400 + sign):
            assert decode(text.encode(encoding)) == (text, encoding)


@pytest.mark.parametrize(
    "content", [f"Ward 3\n{PLAIN}".encode("utf-8-sig") + b"b,Jos\xe9", PLAIN.encode("cp850"), PLAIN.encode("utf-16-le")]
)
def test_a_sheet_that_fits_no_encoding_is_refused(content, tmp_path):
    (tmp_path / "sheet.csv").write_bytes(content)
    with pytest.raises(InputError, match="Save it as 'CSV UTF-8'"):
        grouped(tmp_path / "sheet.csv")


def test_a_workbook_reads_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    sheet = book.create_sheet()
    for row in [["Ward 3"], [], ["Image", "Sample"], *EXPECTED.items()]:
        sheet.append(row)
    sheet["B4"], sheet["B4"].number_format = 7, "000"
    book.save(tmp_path / "sheet.xlsx")
    assert grouped(tmp_path / "sheet.xlsx")[0] == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "\nc.jpg,1", "row 6: 'c.jpg' matches no picture"),
        (PLAIN + "a.jpg,1", "row 5: 'a.jpg' could be p1/a.jpg or p2/a.jpg"),
        (PLAIN + "b.jpg,1", "row 5: 'b.jpg' is already in sample 'NA'"),
        (PLAIN.replace("007", ""), "row 2: 'p1/a.jpg' has no sample"),
        (PLAIN.replace("007", "Doe, J"), "row 2 has more values"),
        (PLAIN.replace("NA", '"NA'), "row 3: a quote"),
        (PLAIN.replace("sample", "patient"), "no header row"),
        ("image,sample\n", "lists no pictures"),
    ],
)
def test_a_doubtful_row_is_named(text, message, tmp_path):
    (tmp_path / "sheet.csv").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        grouped(tmp_path / "sheet.csv")


def test_unlisted_pictures_keep_their_folder_and_are_mentioned(tmp_path):
    (tmp_path / "sheet.csv").write_text("image,sample\nb.jpg,007\n")
    samples, sentence = grouped(tmp_path / "sheet.csv")
    assert list(samples.values()) == ["p1", "007", "p2"] and "does not list 2 pictures" in sentence
