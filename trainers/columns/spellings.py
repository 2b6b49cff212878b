"""The other ways in which programs write an id, each of which has another key."""

import re
import unicodedata
from contextlib import suppress
from itertools import product

_HEX = re.compile(r"(?:[0-9a-f]{2}){4,}", re.IGNORECASE)
_UUID = re.compile(r"\{?([0-9a-f]{8})-?" + r"([0-9a-f]{4})-?" * 3 + r"([0-9a-f]{12})\}?", re.I)
_LONG_NUMBER = re.compile(r"-?[0-9]{16,20}")
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


def same_id(text: str, *, as_bytes: bool) -> set[str]:
    """Returns the spellings that surely stand for this id: its accents, and the forms of a UUID.

    With `as_bytes`, they include the binary cell that hexadecimal text stands for.
    """
    spellings = {unicodedata.normalize(form, text) for form in ("NFC", "NFD")}
    raw = text.encode(errors="surrogateescape")
    digits = raw.hex() if re.search("[\udc80-\udcff]", text) else text
    if found := _UUID.fullmatch(digits):
        dashed, digits = "-".join(found.groups()), "".join(found.groups())
        forms = (dashed, f"{{{dashed}}}", digits)
        spellings |= {case(form) for form in forms for case in (str.lower, str.upper)}
    if as_bytes and _HEX.fullmatch(digits):
        spellings |= {digits, bytes.fromhex(digits).decode(errors="surrogateescape")}
    # Digits alone would be read as a number, which is another id.
    return {spelling for spelling in spellings if not spelling.strip().isdigit()} - {text}


def recased(text: str, most_letters: int) -> set[str]:
    """Returns it in the usual letter cases, and in all others if it has few enough letters."""
    spellings = {text.lower(), text.upper(), text.title(), text.capitalize()}
    choices = [{letter.lower(), letter.upper()} for letter in text]
    if sum(len(cases) > 1 for cases in choices) <= most_letters:
        spellings |= {*map("".join, product(*choices))}
    return spellings - {text}


def garbled(text: str) -> set[str]:
    """Returns what other encodings, plain characters or a float make of it, or it was made from."""
    decomposed = unicodedata.normalize("NFD", text)
    spellings = {
        unicodedata.normalize("NFKC", text),
        "".join(letter for letter in decomposed if not unicodedata.combining(letter)),
    }
    spellings |= {text.translate(_PLAIN_MARKS), text.replace("'", "\u2019")}
    for written, read in ("utf-8", "cp1252"), ("cp1252", "utf-8"):
        with suppress(UnicodeError):
            spellings.add(text.encode(written).decode(read))
    if _LONG_NUMBER.fullmatch(text):
        spellings |= {f"{float(text):.0f}", repr(float(text))}
    return spellings - {text}
