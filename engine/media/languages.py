"""Speech APIs name a language by its ISO 639-1 code, and a prompt names it in English."""

import re
from dataclasses import dataclass

import langcodes

from engine.errors import InvalidRequest

_TABLE = """
af Afrikaans, am Amharic, ar Arabic, as Assamese, az Azerbaijani, ba Bashkir, be Belarusian, bg Bulgarian, bn Bengali,
bo Tibetan, br Breton, bs Bosnian, ca Catalan, cs Czech, cy Welsh, da Danish, de German, el Greek, en English,
eo Esperanto, es Spanish, et Estonian, eu Basque, fa Persian, fi Finnish, fil Filipino, fo Faroese, fr French, ga Irish,
gl Galician, gu Gujarati, ha Hausa, haw Hawaiian, he Hebrew, hi Hindi, hr Croatian, ht Haitian Creole, hu Hungarian,
hy Armenian, id Indonesian, ig Igbo, is Icelandic, it Italian, ja Japanese, jv Javanese, jw Javanese, ka Georgian,
kk Kazakh, km Khmer, kn Kannada, ko Korean, ku Kurdish, ky Kyrgyz, la Latin, lb Luxembourgish, ln Lingala, lo Lao,
lt Lithuanian, lv Latvian, mg Malagasy, mi Maori, mk Macedonian, ml Malayalam, mn Mongolian, mr Marathi, ms Malay,
mt Maltese, my Burmese, nb Norwegian, ne Nepali, nl Dutch, nn Nynorsk, no Norwegian, oc Occitan, om Oromo, or Odia,
pa Punjabi, pl Polish, ps Pashto, pt Portuguese, ro Romanian, ru Russian, rw Kinyarwanda, sa Sanskrit, sd Sindhi,
si Sinhala, sk Slovak, sl Slovenian, sn Shona, so Somali, sq Albanian, sr Serbian, su Sundanese, sv Swedish, sw Swahili,
ta Tamil, te Telugu, tg Tajik, th Thai, tk Turkmen, tl Tagalog, tr Turkish, tt Tatar, ug Uyghur, uk Ukrainian, ur Urdu,
uz Uzbek, vi Vietnamese, xh Xhosa, yi Yiddish, yo Yoruba, yue Cantonese, zh Chinese, zu Zulu
"""
_NAMES = dict(entry.strip().split(" ", 1) for entry in _TABLE.split(","))
_SCRIPTS = {
    "Arab": "Arabic",
    "Cyrl": "Cyrillic",
    "Deva": "Devanagari",
    "Guru": "Gurmukhi",
    "Hans": "Simplified",
    "Hant": "Traditional",
    "Latn": "Latin",
    "Mong": "Mongolian",
}


@dataclass(frozen=True)
class Language:
    name: str
    script: str | None = None

    @property
    def written(self) -> str:
        if self.script in ("Simplified", "Traditional"):
            return f"{self.script} {self.name}"
        return f"{self.name} ({self.script} script)" if self.script else self.name


def read_language(value: str | None, param: str) -> Language | None:
    """Takes a code (`de`), a locale (`pt-BR`, `sr-Latn`) or a name. None leaves the language to the model."""
    value = (value or "").strip().lower().partition(".")[0]  # A POSIX locale ends in its encoding.
    if value in ("", "auto"):
        return None
    if value.title() in _NAMES.values() or re.fullmatch("[a-z]{4,20}( [a-z]{2,20}){0,2}", value):
        first, _, rest = value.title().partition(" ")
        return Language(rest, first) if rest and first in ("Simplified", "Traditional") else Language(value.title())
    tag = _parsed(value)
    if tag is None or tag.language not in _NAMES:
        message = f"{param} is not a known code. Use ISO 639-1, such as de, or a name, such as German."
        raise InvalidRequest(message, param)
    return Language(_NAMES[tag.language], _script(tag, param))


def tagged_language(value: str | None) -> str | None:
    """The name for a track's tag, such as `ger` or `deu`; the code itself if it has none; None if it says nothing."""
    tag = _parsed(value or "und")
    if tag is None or tag.language in (None, "mis", "mul"):
        return None
    return _NAMES.get(str(tag.language), tag.language)


def _parsed(value: str) -> langcodes.Language | None:
    try:
        # Codes in the table stay as they are: `tl` would become `fil`.
        return langcodes.Language.get(value, normalize=re.split("[-_]", value)[0] not in _NAMES)
    except ValueError:
        return None


def _script(tag: langcodes.Language, param: str) -> str | None:
    """The one that is named, or that a region implies where regions differ in it."""
    script, usual = tag.maximize().script, langcodes.Language.make(tag.language).maximize().script
    if script == usual and not (script in _SCRIPTS and (tag.script or (tag.territory and tag.language == "zh"))):
        return None
    if script not in _SCRIPTS:
        raise InvalidRequest(f"{param} names the script {script}, which is not supported. Leave it out.", param)
    return _SCRIPTS[script]
