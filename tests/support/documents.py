"""Documents made for the tests, and two ways to see what the model is given of them."""

import base64
import io
import zipfile
from pathlib import Path

from PIL import Image

from engine.inputs.documents.reader import DocumentReader
from engine.media.lease import Lease
from engine.media.sources import Sources
from engine.request import Document
from tests.protocols.samples import user

SAMPLES = Path(__file__).parents[1] / "fixtures" / "documents"
PROSE = "Tides follow the moon, and twice a month the sun pulls the same way. " * 2
RED_BOX = "1 0 0 rg 0 0 900 200 re f"


def written(text: str, x=10, y=100, size=12) -> str:
    return f"BT /F {size} Tf {x} {y} Td ({text}) Tj ET"


def pdf(*pages: str, trailer="", typed="", annotation="") -> bytes:
    """Each page is a content stream. What is `typed` stands in a form's field on the first."""
    field = f"[{3 + 2 * len(pages)} 0 R]" if typed or annotation else "[]"
    form = f"/AcroForm <</Fields {field}>>" if typed else ""
    faces = {"F": "Helvetica", "B": "Helvetica-Bold", "I": "Helvetica-Oblique"}
    faces["E"] = f"Courier /ToUnicode {4 + 2 * len(pages)} 0 R"  # Its @ stands for an emoji.
    fonts = " ".join(f"/{key} <</Type /Font /Subtype /Type1 /BaseFont /{face}>>" for key, face in faces.items())
    font = f"<</Font <<{fonts}>>>>"
    kids = " ".join(f"{3 + 2 * at} 0 R" for at in range(len(pages)))
    objects = [f"<</Type /Catalog /Pages 2 0 R {form}>>", f"<</Type /Pages /Kids [{kids}] /Count {len(pages)}>>"]
    for page in pages:
        box = f"/MediaBox [0 0 900 600] /Resources {font} /Annots {field} /Contents {len(objects) + 2} 0 R"
        objects += [f"<</Type /Page /Parent 2 0 R {box}>>", f"<</Length {len(page)}>>\nstream\n{page}\nendstream"]
    widget = "/Type /Annot /Subtype /Widget /FT /Tx /T (name) /F 4 /Rect [10 300 400 330] /DA (/Helv 12 Tf)"
    objects.append(annotation or f"<<{widget} /V ({typed})>>")
    emoji = "1 beginbfchar <40> <D83DDE00> endbfchar"
    objects.append(f"<</Length {len(emoji)}>>\nstream\n{emoji}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, text in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{text}\nendobj\n"
    end = f"trailer\n<</Size {len(objects) + 1} /Root 1 0 R {trailer}>>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + table + end).encode()


def scan():
    Image.new("RGB", (60, 60), "blue").save(file := io.BytesIO(), "PDF")
    return file.getvalue()


def uri(data: bytes, media_type="application/octet-stream") -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def prompt(server, data, **file):
    part = {"type": "file", "file": {"file_data": data, **file}}
    response = server.http.post("/tokenize", json={"messages": user([part])})
    assert response.status_code == 200, response.text
    return response.json()["tokens"]


def read(data, sees=True, **fields):
    return DocumentReader(Sources(None, False), sees).read(Document(data, **fields), 10_000, Lease())


_SCHEMAS = "http://schemas.openxmlformats.org"
_RELATION = f"{_SCHEMAS}/officeDocument/2006/relationships"
NAMESPACES = (
    f'xmlns:w="{_SCHEMAS}/wordprocessingml/2006/main" xmlns:a="{_SCHEMAS}/drawingml/2006/main" xmlns:r="{_RELATION}"'
)


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(text):
    return f"<w:p>{run(text)}</w:p>"


def docx(body, **parts):
    """Each of the `parts` is named for its kind, such as `header` or `image`, which is also its id."""

    def related(targets):
        links = "".join(f'<Relationship Id="{kind}" Type="{_RELATION}/{kind}" Target="{to}"/>' for kind, to in targets)
        return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{links}</Relationships>'

    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("_rels/.rels", related([("officeDocument", "word/document.xml")]))
        archive.writestr("word/document.xml", f"<w:document {NAMESPACES}><w:body>{body}</w:body></w:document>")
        archive.writestr("word/_rels/document.xml.rels", related((kind, kind) for kind in parts))
        for kind, content in parts.items():
            archive.writestr(f"word/{kind}", content)
            archive.writestr(f"word/_rels/{kind}.rels", related([("image", "image")]))
    return file.getvalue()
