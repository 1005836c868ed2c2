"""What Word shows of a file reaches the model."""

import base64
import struct

import pytest

from engine import InvalidRequest, Media, TooLarge
from engine.inputs.documents.figures import Figure
from tests.protocols.samples import RED
from tests.support.documents import NAMESPACES, PROSE, docx, paragraph, prompt, read, run, uri
from tests.support.text import TOKENIZER

PICTURE = '<w:p><w:r><w:drawing><a:blip r:embed="image"/></w:drawing></w:r></w:p>'


def field(data):
    begin = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar></w:r>'
    return f'{begin}<w:r><w:fldChar w:fldCharType="end"/></w:r>'


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        (run("10") + run("3", '<w:vertAlign w:val="superscript"/>'), "10^3"),
        (run("2") + run("n", '<w:vertAlign w:val="superscript"/>'), "2^n"),
        (run("10") + "".join(run(each, '<w:vertAlign w:val="superscript"/>') for each in "-12"), "10^-12"),
        (run("2") + run("nd", '<w:vertAlign w:val="superscript"/>'), "2nd"),
        (run("101") + run("2", '<w:vertAlign w:val="subscript"/>'), "101_2"),
        (run("shown") + run(" hidden", "<w:vanish/>") + run(" too", '<w:vanish w:val="0"/>'), "shown too"),
        (f"<w:del><w:r><w:delText>40</w:delText></w:r></w:del><w:ins>{run('30')}</w:ins>", "30"),
        (field('<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>') + run("insured"), "☒ insured"),
        (field('<w:checkBox><w:default w:val="1"/><w:checked w:val="0"/></w:checkBox>') + run("insured"), "☐ insured"),
        (field('<w:ddList><w:result w:val="1"/><w:listEntry w:val="no"/><w:listEntry w:val="yes"/></w:ddList>'), "yes"),
        ('<w:r><w:sym w:font="Wingdings" w:char="F0FE"/></w:r>', "☑"),
    ],
    ids=lambda value: "" if "<" in value else value,
)
def test_a_line_reads_as_it_looks(runs, text):
    assert read(docx(f"<w:p>{runs}</w:p>"))[1].strip() == text


def test_cells_stay_in_their_columns():
    rows = [("Item", "In", "Out"), ("Deposit", "250", ""), ("Repairs", "", "250")]
    table = "".join(f"<w:tr>{''.join(f'<w:tc>{paragraph(cell)}</w:tc>' for cell in row)}</w:tr>" for row in rows)
    assert "| Deposit | 250 |  |\n| Repairs |  | 250 |" in read(docx(f"<w:tbl>{table}</w:tbl>"))[1]


def test_headers_footers_and_comments_are_read():
    data = docx(
        paragraph("Body"),
        header=f"<w:hdr {NAMESPACES}><w:p>{run('Dra')}{run('ft')}</w:p>{paragraph('two')}</w:hdr>",
        footer=f"<w:ftr {NAMESPACES}>{paragraph('Account 12')}</w:ftr>",
        comments=f"<w:comments {NAMESPACES}><w:comment>{paragraph('Why?')}</w:comment></w:comments>",
    )
    assert read(data)[1] == "Body\n\nHeader: Draft two\n\nFooter: Account 12\n\nComment: Why?\n"


def test_a_picture_stands_in_its_place(server):
    data = docx(paragraph(PROSE) + PICTURE + paragraph("After"), image=base64.b64decode(RED))
    text = TOKENIZER.decode(prompt(server, uri(data), filename="a.docx"))
    assert text.index("Tides") < text.index("<|image>") < text.index("After")


def test_a_picture_in_a_header_is_shown():
    data = docx(paragraph(PROSE), header=f"<w:hdr {NAMESPACES}>{PICTURE}</w:hdr>", image=base64.b64decode(RED))
    assert [part.media.source for part in read(data) if isinstance(part, Figure)] == [RED]


@pytest.mark.parametrize(
    "picture", [PICTURE, PICTURE.replace('a:blip r:embed="image"', "a:wgp")], ids=["EMF", "shapes"]
)
def test_a_picture_that_cannot_be_shown_is_refused(picture):
    with pytest.raises(InvalidRequest, match=r"picture 1 is a drawing.*Export the file as a PDF"):
        read(docx(paragraph(PROSE) + picture, image=b"\1\0\0\0 EMF" + bytes(80)))


@pytest.mark.parametrize("sees", [True, False])
def test_a_letterhead_that_cannot_be_shown_is_left_out(sees):
    data = docx(paragraph("Closed today"), header=f"<w:hdr {NAMESPACES}>{PICTURE}</w:hdr>", image=b"EMF")
    _, text, figure, *_ = read(data, sees)
    assert "Closed today" in text and isinstance(figure, Figure) and figure.media is None


def test_a_file_of_pictures_alone_is_a_scan():
    data = docx(PICTURE, image=base64.b64decode(RED))
    assert [part.source for part in read(data) if isinstance(part, Media)] == [RED]
    with pytest.raises(InvalidRequest, match="it is a scan"):
        read(data, sees=False)


def test_the_unpacked_size_is_checked_first():
    data = bytearray(docx(paragraph("Body"), image=b"a"))
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 300 << 20)
    with pytest.raises(TooLarge, match="unpacks to over 256 MiB"):
        read(bytes(data))


def test_a_damaged_file_is_refused():
    with pytest.raises(InvalidRequest, match="damaged"):
        read(docx(paragraph("Body") + "<w:p>"))
