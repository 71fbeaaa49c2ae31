"""All that a new node needs to join, as one word that survives a shell and a clipboard."""

import base64
import binascii
import re
import zlib

import msgspec

from tidelane.model.errors import Refused

PREFIX = "tlticket_"
_MAX_BYTES = 1 << 16


class Ticket(msgspec.Struct, frozen=True, omit_defaults=True):
    url: str
    node: str
    token: str
    pool: str = ""
    certificates: str = ""
    """What the server's own certificate is checked against, as PEM."""

    def written(self) -> str:
        packed = base64.urlsafe_b64encode(zlib.compress(msgspec.json.encode(self)))
        return PREFIX + packed.decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> "Ticket":
        try:
            packed = base64.urlsafe_b64decode(text.strip().removeprefix(PREFIX) + "==")
            plain = zlib.decompressobj().decompress(packed, _MAX_BYTES)
            return msgspec.json.decode(plain, type=cls)
        except (binascii.Error, ValueError, zlib.error, msgspec.DecodeError):
            raise Refused(
                'this is not a whole ticket. Make one with "tidelane invite NODE".'
            ) from None


def without_tickets(text: str) -> str:
    return re.sub(rf"{PREFIX}[\w-]+", "[ticket]", text)
