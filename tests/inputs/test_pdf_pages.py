"""Whatever a reader sees on a page reaches the model, as text or as the page's picture."""

import io
import subprocess
import sys

import pypdfium2
import pytest

from engine import Media
from engine.inputs.documents.figures import Figure
from tests.support.documents import PROSE, SAMPLES, pdf, prompt, read, uri, written


def seen(data):
    """The text of a PDF of one page, and whether its picture follows."""
    _, text, *pictures, _ = read(data)
    return text.removeprefix("[Page 1]\n"), any(
        isinstance(p, Media) or (isinstance(p, Figure) and p.media) for p in pictures
    )


def sample(name):
    return seen((SAMPLES / name).read_bytes())


@pytest.mark.parametrize(
    ("name", "lines"),
    [  # As pdftotext -layout gives them, apart from the widths of the gaps.
        ("filled-form.pdf", ["Boat: Sloop", "Tender:", "Berth: North 14", "Masts: 2", "Past fines: 0"]),
        ("turned-table.pdf", [f"{day} March, ferry ticket to the island {day + 35}" for day in range(10, 14)]),
        ("arabic.pdf", ["تغادر العبارة الميناء في الساعة السابعة صباحا", "سعر التذكرة 45 درهما للشخص"]),
    ],
)
def test_lines_are_in_reading_order(name, lines):
    found = [" ".join(line.split()) for line in sample(name)[0].splitlines() if line]
    assert found[-len(lines) :] == lines


def test_cells_stay_in_their_columns():
    text, picture = sample("empty-cells.pdf")
    heading, deposit, repairs = text.splitlines()[-3:]
    assert (deposit.index("250.00"), repairs.index("250.00")) == (heading.index("Paid in"), heading.index("Paid out"))
    assert not picture


def test_newspaper_columns_are_read_in_turn():
    lines = [
        f"{side} line {row} tells of the ferry and of its long trip to the island and"
        for side in ("left", "right")
        for row in range(30)
    ]
    text, _ = seen(
        pdf(" ".join(written(line, 60 + at // 30 * 400, 540 - at % 30 * 14) for at, line in enumerate(lines)))
    )
    assert " ".join(text.split()) == " ".join(lines)


@pytest.mark.parametrize("name", ["stamped-scan.pdf", "no-unicode-map.pdf"])
def test_a_page_whose_text_misleads_is_shown(name):
    text, picture = sample(name)
    assert picture and "IHUU" not in text


def test_a_tick_is_seen(server):
    files = [(SAMPLES / f"ticked-{which}.pdf").read_bytes() for which in ("first", "second")]
    first, second = (read(data)[2].media.source for data in files)
    assert first != second
    assert len(prompt(server, uri(files[0]))) > 280


IMAGE = "BI /W 1 /H 1 /CS /G /BPC 8 /F /AHx ID 40> EI"


@pytest.mark.parametrize(
    ("drawing", "shown"),
    [
        pytest.param("10 520 m 890 520 l S", False, id="rule"),
        pytest.param("10 520 880 1 re f 10 40 880 1 re f", False, id="rules at the head and the foot"),
        pytest.param(f"{written('North', 10, 300)} 10 297 30 0.7 re f", False, id="underline"),
        pytest.param("3 102 3 3 re f", False, id="bullet"),
        pytest.param("0.95 g 0 0 900 600 re f 0 g", False, id="shading"),
        pytest.param(f"q 300 0 0 200 100 200 cm {IMAGE} Q", True, id="photo"),
        pytest.param(f"q 60 0 0 40 400 250 cm {IMAGE} Q", True, id="signature"),
        pytest.param("100 200 m 200 300 l 300 250 l S", True, id="chart"),
        pytest.param("100 550 10 10 re S", True, id="tick box in the margin"),
        pytest.param("70 20 m 90 55 110 5 130 45 c S", True, id="signature at the foot"),
        pytest.param("1 0 0 RG 800 540 m 830 570 l 800 570 m 830 540 l S", True, id="cross at the head"),
        pytest.param("1 0 0 rg 3 102 3 3 re f 0 g", True, id="red dot"),
        pytest.param("1 1 0.92 rg 0 90 900 30 re f 0 g", True, id="pale highlight"),
        pytest.param(f"{written('North', 10, 300)} 60 302 300 3 re f", True, id="bar"),
        pytest.param(f"{written('North', 10, 300)} 60 303 300 1 re f", True, id="thin bar"),
        pytest.param(f"{written('North', 10, 300)} 10 290 300 3 re f", True, id="bar under its label"),
        pytest.param("10 290 300 1 re f 10 270 120 1 re f", True, id="thin bars on their own lines"),
        pytest.param("0.92 g 60 300 300 15 re f 0 g", True, id="pale bar"),
        pytest.param(f"{written(',', 10, 300)} 8 298.5 50 0.7 re f", False, id="underlined comma"),
        pytest.param(f"1 0 0 rg {written('Invoice 17', 10, 300)} 0 g", True, id="red text"),
        pytest.param(f"0.6 g {written('Sold out', 10, 300)} 0 g", True, id="gray text"),
        pytest.param(f"0.15 g {written('Heading', 10, 120, 20)} 0 g", False, id="nearly black heading"),
        pytest.param("BT /F 12 Tf 10 300 Td (2) Tj /F 8 Tf 5 Ts (n) Tj 0 Ts ET", True, id="raised letter"),
        pytest.param("BT /F 12 Tf 10 300 Td (x) Tj /F 8 Tf 5 Ts (2) Tj 0 Ts ET", True, id="power of a letter"),
        pytest.param("BT /F 12 Tf 10 300 Td (101) Tj /F 8 Tf -2 Ts (2) Tj 0 Ts ET", True, id="subscript"),
        pytest.param(written("Set close", 10, 112), False, id="next line"),
        pytest.param("10 103 200 0.7 re f", True, id="struck out"),
        pytest.param(f"{written('Void', 10, 300)} 1 g 5 295 90 20 re f 0 g", True, id="painted out"),
        pytest.param(f"{written('10', 10, 300)} {written('3', 23.5, 305, 8)}", True, id="power"),
    ],
)
@pytest.mark.slow
def test_a_picture_is_spent_on_more_than_decoration(drawing, shown):
    text, picture = seen(pdf(f"{drawing} {written(PROSE)}"))
    assert PROSE.strip() in text and picture == shown


def in_fonts(*pieces, x=10, y=300):
    return f"BT {x} {y} Td {' '.join(f'/{font} 12 Tf ({text}) Tj' for font, text in pieces)} ET"


@pytest.mark.parametrize(
    ("drawing", "line"),
    [
        (in_fonts(("F", "Yes, "), ("B", "Yes"), ("F", " or "), ("I", "not now")), "Yes, **Yes** or *not now*"),
        (f"q 2 Tr {written('Outlined', y=300)} Q", "**Outlined**"),
        ("BT /F 12 Tf 1 0 0.3 1 10 300 Tm (Slanted) Tj ET", "*Slanted*"),
        (f"{written('Tea or coffee', y=300)} 10 298 20 0.7 re f", "<u>Tea</u> or coffee"),
        (f"{written('Heading', y=300)} 10 298 800 0.7 re f", "Heading"),
        (in_fonts(("B", "Price*"), ("F", " in euros")), "<b>Price*</b> in euros"),
        (in_fonts(("B", "Note:"), ("I", "late")), "<b>Note:</b><i>late</i>"),
        (in_fonts(("F", "Tides"), ("I", " . . . "), ("F", "7")), "Tides . . . 7"),
    ],
    ids=["fonts", "outlined", "slanted", "underlined", "rule under a heading", "asterisk", "touching", "dots"],
)
def test_emphasis_is_marked_and_costs_no_picture(drawing, line):
    text, picture = seen(pdf(f"{drawing} {written(PROSE)}"))
    assert text.splitlines()[0] == line and not picture


def test_emphasis_keeps_cells_in_their_columns():
    cells = [
        in_fonts((font, name), y=y) + " " + written("250", 200, y)
        for font, name, y in (("B", "Sum", 300), ("F", "Tea", 286))
    ]
    first, second, *_ = seen(pdf(" ".join([*cells, written(PROSE)])))[0].splitlines()
    assert first.startswith("**Sum** ") and first.index("250") == second.index("250")


def test_emphasis_is_marked_in_blocks_that_stand_side_by_side():
    blocks = [
        f"{in_fonts(('B', heading), x=x)} {written(name, x, 286)}"
        for x, heading, name in ((10, "Bill to", "Harbor"), (300, "Ship to", "Island"))
    ]
    text, picture = seen(pdf(" ".join([*blocks, written(PROSE)])))
    assert text.split()[:6] == ["**Bill", "to", "Ship", "to**", "Harbor", "Island"] and not picture


def test_a_cells_border_is_no_underline():
    borders = "9 298 23 0.7 re f 8.5 298 0.7 14 re f 32 298 0.7 14 re f"
    assert seen(pdf(f"{written('Tea', y=300)} {borders} {written(PROSE)}"))[0].split()[0] == "Tea"


def test_an_emoji_is_kept_or_shown():
    text, picture = seen(pdf(f"{in_fonts(('B', 'Sold'), ('E', ' @ out'))} {written(PROSE)}"))
    assert text.startswith("**Sold** \U0001f600 out\n") and not picture
    assert seen(pdf(f"{in_fonts(('E', '@'))} {written(PROSE)}"))[1]


def test_emphasis_that_could_belong_to_either_of_two_lines_is_shown():
    text, picture = seen(pdf(f"{in_fonts(('B', 'Yes'))} {in_fonts(('F', 'Yes'), y=280)} {written(PROSE)}"))
    assert "*" not in text and picture


LOGO = f"q 60 0 0 40 800 540 cm {IMAGE} Q"


@pytest.mark.parametrize(
    ("drawings", "shown"),
    [
        pytest.param([LOGO, LOGO, LOGO], [1], id="on every page"),
        pytest.param(["", LOGO, LOGO], [2], id="after a cover"),
        pytest.param([LOGO, LOGO, ""], [1, 2], id="on some pages"),
        pytest.param([LOGO, LOGO.replace("40>", "80>")], [1, 2], id="another image in its place"),
        pytest.param([LOGO, LOGO, f"{LOGO} 70 20 m 130 45 l S"], [1, 3], id="and a signature"),
    ],
)
def test_a_logo_is_shown_once(drawings, shown):
    parts = read(pdf(*(f"{drawing} {written(PROSE)}" for drawing in drawings)))
    assert [part.name for part in parts if isinstance(part, Figure)] == [f"page {number}" for number in shown]


@pytest.mark.parametrize("ink", ["1 g", "3 Tr", "0.95 g 0 0 900 600 re f 1 g"], ids=["white", "unpainted", "on gray"])
def test_hidden_text_stays_hidden(ink):
    assert seen(pdf(f"q {ink} {written('Pay 999', y=300)} Q {written(PROSE)}")) == (PROSE.strip() + "\n", False)


@pytest.mark.parametrize("rotation", [0, 90])
def test_hidden_text_in_an_embedded_page_stays_hidden(rotation):
    inner = pypdfium2.PdfDocument(pdf(f"q 1 g {written('Pay 999', y=300)} Q {written(PROSE)}"))
    with pypdfium2.PdfDocument.new() as outer:
        page = outer.new_page(900, 600)
        page.insert_obj(inner.page_as_xobject(0, outer).as_pageobject())
        page.set_rotation(rotation)
        page.gen_content()
        outer.save(file := io.BytesIO())
    assert seen(file.getvalue())[0].split() == PROSE.split()


def test_hidden_text_on_a_page_that_is_an_image_stays_hidden():
    paper = f"q 900 0 0 600 0 0 cm {IMAGE.replace('40>', 'FF>')} Q"
    assert seen(pdf(f"{paper} q 1 g {written('Pay 999', y=300)} Q {written(PROSE)}"))[0].split() == PROSE.split()


def test_white_text_on_black_is_read():
    text, picture = seen(pdf(f"q 0 290 200 30 re f 1 g {written('Total', y=300)} Q {written(PROSE)}"))
    assert "Total" in text and picture


@pytest.mark.parametrize("height", [200, 600])
def test_a_scans_recognized_text_is_read(height):
    text, picture = seen(pdf(f"q 900 0 0 {height} 0 0 cm {IMAGE} Q 3 Tr {written(PROSE)}"))
    assert PROSE.strip() in text and picture


def test_a_comment_is_read_and_a_link_costs_nothing():
    place = "/Type /Annot /F 4 /Rect [10 300 30 320]"
    text, picture = seen(pdf(written(PROSE), annotation=f"<<{place} /Subtype /Text /Contents (Check this)>>"))
    assert text.endswith("[Comment: Check this]\n") and picture
    link = f"{written(PROSE)} 0 0 1 rg {written('Go', 12, 305)}"
    text, picture = seen(pdf(link, annotation=f"<<{place} /Subtype /Link>>"))
    assert text.split() == ["Go", *PROSE.split()] and not picture


def test_the_script_imports_nothing_else_of_the_engine():
    package = "engine.inputs.documents.pdf"
    program = f"import sys, {package}.script; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    others = {name for name in loaded if name.startswith("engine.") and not name.startswith(package)}
    assert others == {"engine.inputs", "engine.inputs.documents"}
