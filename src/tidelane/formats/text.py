"""Files as editors and spreadsheets save them, into plain text."""

import json
import logging
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tidelane.model.errors import Problem, Refused

if TYPE_CHECKING:
    from bs4 import UnicodeDammit

log = logging.getLogger(__name__)
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # A refusal says it, with the line.

MIB = 1 << 20
_WINDOWS = "windows-1252"
_PACKED = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")


def place_of(path: Path) -> str:
    return "<stdin>" if str(path) == "-" else str(path)


def read_text(path: Path, limit_bytes: int) -> str:
    """A file, or standard input for `-`, with `\\n` for every line end."""
    too_large = f"it is above the limit of {limit_bytes // MIB}MiB. Split it."
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(limit_bytes + 1)
        elif path.stat().st_size > limit_bytes:
            raise Refused(Problem(too_large, place=place_of(path)))
        else:
            with path.open("rb") as file:
                data = file.read(limit_bytes + 1)
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise Refused(Problem(f"cannot read it: {cause}.", place=place_of(path))) from None
    if len(data) > limit_bytes:
        raise Refused(Problem(too_large, place=place_of(path)))
    return decode_text(data, place_of(path))


def decode_text(data: bytes, place: str) -> str:
    from bs4 import UnicodeDammit

    if data.startswith(_PACKED):
        message = "it is a workbook or an archive. Unpack it, or save it as CSV."
        raise Refused(Problem(message, place=place))
    # Candidates in a fixed order, since detectors that go by statistics misread short files.
    unicode = json.detect_encoding(data)
    decoded = UnicodeDammit(data, user_encodings=[unicode, _WINDOWS])
    _refuse_misreading(data, unicode, decoded, place)
    return _unfenced(_with_unix_line_ends(decoded.unicode_markup or ""))


def _unfenced(text: str) -> str:
    """What was copied from a chat or a README with its code fence. Line numbers stay."""
    fence = re.match(r"(\s*)```\w* *(?=\n)", text)
    if fence and (body := text[fence.end() :].rstrip()).endswith("\n```"):
        return fence[1] + body.removesuffix("```")
    return text


def _refuse_misreading(data: bytes, unicode: str, decoded: "UnicodeDammit", place: str) -> None:
    """The library gives some text for any bytes. It must keep all the Unicode that they hold."""
    intact = data.decode(unicode, "ignore")
    if "\0" in intact:
        raise Refused(Problem("it is not a text file. Save it as UTF-8.", place=place))
    if decoded.unicode_markup == intact:
        return
    before = data.decode(unicode, "replace").partition("\N{REPLACEMENT CHARACTER}")[0]
    place = f"{place}:{_last_line(before)}"
    if (unicode, decoded.original_encoding) != ("utf-8", _WINDOWS) or (
        decoded.contains_replacement_characters or not intact.isascii()
    ):
        message = "a byte here does not fit the encoding of the rest. Retype that character,"
        raise Refused(Problem(f"{message} and save the file as UTF-8.", place=place))
    log.warning(
        "%s is not UTF-8, so the file is read as Windows-1252. "
        "If it is in another encoding, save it as UTF-8.",
        place,
    )


def _with_unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _last_line(text: str) -> int:
    return _with_unix_line_ends(text).count("\n") + 1
