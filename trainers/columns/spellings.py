"""The other ways in which programs write an id, each of which has another key."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, islice, product

_HEX = re.compile(r"(?:[0-9a-f]{2}){4,}", re.IGNORECASE)
_UUID = re.compile(r"\{?([0-9a-f]{8})-?" + r"([0-9a-f]{4})-?" * 3 + r"([0-9a-f]{12})\}?", re.I)
_RAW_BYTE = re.compile("[\udc80-\udcff]")
_LONG_NUMBER = re.compile(r"-?[0-9]{16,20}")
_CLOCK = re.compile(r"([0-9]{2}:[0-9]{2})(:00)?")
# Longer text is prose, whose single letters are not varied.
_LONGEST_VARIED = 256
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
_FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
_ACCENTED = [chr(code) for code in range(0xC0, 0x180) if unicodedata.decomposition(chr(code))]
# What a letter may have been before it lost its accent, or could not be written at all.
_WITH_ACCENT = {
    plain: [letter for letter in _ACCENTED if unicodedata.normalize("NFD", letter)[0] == plain]
    for plain in map(chr, range(0x41, 0x7B))
} | {lost: [*map(chr, range(0xC0, 0x100))] for lost in "?\ufffd"}


def same_id(text: str, *, as_bytes: bool) -> set[str]:
    """Returns the spellings that surely stand for this id: its accents, and the forms of a UUID.

    With `as_bytes`, they include the binary cell that hexadecimal text stands for.
    """
    spellings = {unicodedata.normalize(form, text) for form in ("NFC", "NFD")}
    digits = text.encode(errors="surrogateescape").hex() if _RAW_BYTE.search(text) else text
    if found := _UUID.fullmatch(digits):
        dashed, digits = "-".join(found.groups()), "".join(found.groups())
        forms = (dashed, f"{{{dashed}}}", digits)
        spellings |= {case(form) for form in forms for case in (str.lower, str.upper)}
    if as_bytes and _HEX.fullmatch(digits):
        raw = bytes.fromhex(digits).decode(errors="surrogateescape")
        spellings |= {digits, raw} if _RAW_BYTE.search(raw) else set()  # Else it is other text.
    # Digits alone would be read as a number, which is another id.
    return {spelling for spelling in spellings if not spelling.strip().isdigit()} - {text}


def garbled(text: str) -> set[str]:
    """Returns what spreadsheets, editors and other encodings make of it, or made it from."""
    decomposed = unicodedata.normalize("NFD", text)
    spellings = {
        unicodedata.normalize("NFKC", text),
        "".join(letter for letter in decomposed if not unicodedata.combining(letter)),
        text.translate(_PLAIN_MARKS),
        text.translate(_FULL_WIDTH),
        text.replace("'", "\u2019"),
        text.replace(" ", "\xa0"),
    }
    for written, read in ("utf-8", "cp1252"), ("cp1252", "utf-8"):
        with suppress(UnicodeError):
            spellings.add(text.encode(written).decode(read))
    if found := _CLOCK.fullmatch(text):
        spellings |= {found[1], f"{found[1]}:00"}
    return spellings - {text}


def rounded(text: str) -> set[str]:
    """Returns what a float64, or a spreadsheet's 15 digits, make of a long number."""
    if not _LONG_NUMBER.fullmatch(text):
        return set()
    lost = len(text.lstrip("-")) - 15
    numbers = (float(text), int(text[:-lost]) * 10**lost, round(int(text), -lost))
    return {repr(float(text)), *(str(int(number)) for number in numbers)} - {text}


def accented(text: str, most: int) -> set[str]:
    """Returns up to `most` spellings with an accent on one of its letters, or on two."""
    if len(text) > _LONGEST_VARIED:
        return set()
    places = [place for place, letter in enumerate(text) if _WITH_ACCENT.get(letter)]

    def spell() -> Iterator[str]:
        for count in 1, 2:
            for chosen in combinations(places, count):
                choices = (_WITH_ACCENT[c] if n in chosen else [c] for n, c in enumerate(text))
                yield from map("".join, product(*choices))

    return {*islice(spell(), most)}


def count_cases(text: str) -> int:
    """Returns in how many letter cases it can be written."""
    return 1 << sum(letter.lower() != letter.upper() for letter in text)


def recased(text: str, most: int) -> set[str]:
    """Returns it in all letter cases if there are at most `most`, and else in the likeliest."""
    usual = [text.lower(), text.title(), text.capitalize(), text.upper()]
    if len(text) > _LONGEST_VARIED:
        return {*usual} - {text}
    if count_cases(text) <= most:
        return {*map("".join, product(*({c.lower(), c.upper()} for c in text)))} - {text}
    words = re.findall(r"[^\W\d_]+|[\W\d_]+", text)
    by_word = product(*(dict.fromkeys((w.lower(), w.capitalize(), w.upper())) for w in words))
    usual += map("".join, islice(by_word, most // 2))
    # Names such as McDonald and iPhone have one capital more.
    more = (each[:n] + each[n].upper() + each[n + 1 :] for each in usual for n in range(len(each)))
    return {*usual, *islice(more, most)} - {text}
