"""Files as editors and spreadsheets save them, into plain text."""

import codecs
import re
import sys
from pathlib import Path

from tidelane.model.errors import Problem, Refused

MIB = 1 << 20
_PACKED = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
    text = _decode(data)
    if "\0" in text:
        raise Refused(Problem("it is not a text file. Save it as UTF-8.", place=place_of(path)))
    return _unfenced(text.replace("\r\n", "\n").replace("\r", "\n"))


def _unfenced(text: str) -> str:
    """What was copied from a chat or a README with its code fence. Line numbers stay."""
    fence = re.match(r"(\s*)```\w* *(?=\n)", text)
    if fence and (body := text[fence.end() :].rstrip()).endswith("\n```"):
        return fence[1] + body.removesuffix("```")
    return text


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and len(data) > 1 and (data[0] == 0) != (data[1] == 0):
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
