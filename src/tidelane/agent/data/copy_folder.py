"""One copy on disk: its files, those that are on their way, and the ledger of what was checked."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec


class Checked(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A file that had its source's checksum when it had this size and these times."""

    name: str
    tag: str
    size: int
    modified_ns: int
    changed_ns: int
    """No program can set this back."""


class CopyFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.files, self.partial = path, path / "files", path / "partial"
        self.ledger, self.complete = path / "ledger.jsonl", path / "complete"
        """The second is the first, renamed once every file is in it and on the disk."""

    def as_it_is(self, name: str, tag: str) -> Checked | None:
        with suppress(OSError):
            stat = os.lstat(os.path.join(self.files, name))
            return Checked(name, tag, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return None

    def checked(self) -> dict[str, Checked]:
        """The files that nothing has touched since they were checked."""
        entries, decoder = list[Checked](), msgspec.json.Decoder(Checked)
        with suppress(FileNotFoundError):
            for line in self.ledger.read_bytes().splitlines():
                with suppress(msgspec.DecodeError):  # The last line of a fetch that was cut.
                    entries.append(decoder.decode(line))
        return {each.name: each for each in entries if self.as_it_is(each.name, each.tag) == each}

    def is_intact(self) -> bool:
        decoder = msgspec.json.Decoder(Checked)
        with suppress(OSError, msgspec.DecodeError), self.complete.open("rb") as lines:
            unchanged = [self.as_it_is(e.name, e.tag) == e for e in map(decoder.decode, lines)]
            there = sum(len(names) for _, _, names in os.walk(self.files))
            return len(unchanged) == there > 0 and all(unchanged)
        return False
