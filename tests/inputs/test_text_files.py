"""A text file is read right or refused. Python's own codecs give the expected text."""
# ruff: noqa: RUF001

import pytest

from engine import InvalidRequest, decode_text

GERMAN = "Artikel;Lager\nMöbelpolitur;Köln\nGießkanne, groß;Düsseldorf\nTürklinke für Außentüren;München"
RUSSIAN = "Имя;Город\nИван Петров;Москва\nАнна Смирнова;Новосибирск"
CHINESE = "姓名,城市\n张伟,北京市朝阳区\n王芳,上海市浦东新区\n备注,我们今天下午在公司开会"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (GERMAN, "cp1252"),
        (GERMAN, "cp850"),
        (GERMAN, "mac_roman"),
        pytest.param("id;note\n" + "1;plain\n" * 5000 + GERMAN, "cp1252", id="late accents"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8_r"),
        ("Imię;Miasto\nŁukasz Wiśniewski;Kraków\nMałgorzata Dąbrowska;Częstochowa\nPaweł Zieliński;Poznań", "cp1250"),
        ("Ad;Şehir\nAyşe Yılmaz;İstanbul\nÇağrı Öztürk;Eskişehir\nGökhan Aydın;Diyarbakır", "cp1254"),
        ("名前,都市\n山田太郎,東京\n鈴木さくら,大阪\n備考,明日の会議は午後からです", "cp932"),
        (CHINESE, "gbk"),
        ("이름,도시\n김민수,서울특별시\n비고,내일 회의는 오후에 있습니다", "cp949"),
        ('<meta charset="windows-1252">1,50 €', "cp1252"),
        ("city\nCórdoba", "utf-16-le"),
        ("1 °C", "utf-8"),
        ("\x1b[31mfailed\x1b[0m ✗", "utf-8"),
        ("x ~{<:Ky~} y", "ascii"),
    ],
)
def test_an_encoding_is_told_from_the_bytes(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("row", ["Coffee {};1,50 €", "Sensor {},1 °C", "Café {};12 €", "Item,£{}", "François,{}"])
@pytest.mark.parametrize("rows", [1, 40])
def test_too_few_words_to_tell_by_need_a_charset(row, rows):
    text = "Item;Price\n" + "".join(row.format(number) + "\n" for number in range(rows))
    with pytest.raises(InvalidRequest, match=r"line 2 is not UTF-8.*Save it as UTF-8, or state its charset"):
        decode_text(text.encode("cp1252"))
    assert decode_text(text.encode("cp1252"), "windows-1252") == text


def test_a_close_call_is_refused():
    """Windows-1250 has the same bytes for letters with a cedilla."""
    with pytest.raises(InvalidRequest, match="Save it as UTF-8"):
        decode_text("Secțiuni;Ieșire;Operații;Fișier;pregătită;București\n".encode("iso8859_16"))


@pytest.mark.parametrize("text", [GERMAN, RUSSIAN, CHINESE], ids=["German", "Russian", "Chinese"])
def test_a_stray_byte_in_utf8_is_named(text):
    with pytest.raises(InvalidRequest, match=rf"line {text.count(chr(10)) + 2} is not UTF-8 \(byte 0xE9\)"):
        decode_text(text.encode() + b"\ncaf\xe9\n" + text.encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_cut_inside_a_character_is_named(encoding):
    with pytest.raises(InvalidRequest, match="ends inside a character, so it is cut short"):
        decode_text(CHINESE.encode(encoding)[:-1])
