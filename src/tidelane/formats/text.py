"""Files as editors and spreadsheets save them, into plain text."""

import json
import logging
import re
import sys
from pathlib import Path

from tidelane.model.errors import Problem, Refused

log = logging.getLogger(__name__)

MIB = 1 << 20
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
    if data.startswith(_PACKED):
        message = "it is a workbook or an archive. Unpack it, or save it as CSV."
        raise Refused(Problem(message, place=place_of(path)))
    return _unfenced(_with_unix_line_ends(_decode(data, place_of(path))))


def _unfenced(text: str) -> str:
    """What was copied from a chat or a README with its code fence. Line numbers stay."""
    fence = re.match(r"(\s*)```\w* *(?=\n)", text)
    if fence and (body := text[fence.end() :].rstrip()).endswith("\n```"):
        return fence[1] + body.removesuffix("```")
    return text


def _decode(data: bytes, place: str) -> str:
    # JSON's rule holds for any text that begins with a byte-order mark or an ASCII character.
    encoding: str = json.detect_encoding(data)
    if "\0" in data.decode(encoding, "ignore"):
        raise Refused(Problem("it is not a text file. Save it as UTF-8.", place=place))
    # Read as Windows-1252, each character of UTF-8 beyond ASCII would turn into others.
    if encoding == "utf-8" and not data.isascii() and data.decode("utf-8", "ignore").isascii():
        encoding = "cp1252"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "ignore")
        message = (
            f"the byte 0x{error.object[error.start]:02X} does not fit the encoding of the rest. "
            "Retype that character, and save the file as UTF-8."
        )
        raise Refused(Problem(message, place=f"{place}:{_last_line(before)}")) from None
    if encoding == "cp1252":
        log.warning(
            "%s:%d is not UTF-8, so the file is read as Windows-1252. "
            "If it is in another encoding, save it as UTF-8.",
            place,
            _last_line(re.split(r"[^\0-\x7f]", text, maxsplit=1)[0]),
        )
    return text


def _with_unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _last_line(text: str) -> int:
    return _with_unix_line_ends(text).count("\n") + 1
