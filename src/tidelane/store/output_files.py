"""The outputs that the server keeps: a tar archive for each member of a job, beside its logs."""

import os
import shutil
from pathlib import Path

from tidelane.model.errors import Unavailable

MIN_FREE_BYTES = 1 << 30
"""The database may be on the same disk."""


class OutputFiles:
    """Those of one job. A file has the name of the allocation that it came from."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, allocation: str, offset: int, data: bytes, last: bool) -> None:
        """The last part puts it in the place of those from earlier attempts."""
        draft = self._folder / f"{allocation}.tar.part"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free < MIN_FREE_BYTES + len(data):
                raise Unavailable("the server's disk has no room for outputs.")
            with draft.open("ab" if offset else "wb") as file:
                if file.tell() != offset:
                    raise Unavailable("a part of the outputs is missing. Send them again.")
                file.write(data)
                if last:
                    file.flush()
                    os.fsync(file.fileno())
            if last:
                draft.replace(draft.with_suffix(""))
                for older in self._of_rank(self._numbers(allocation)[2])[:-1]:
                    older.unlink()
        except OSError as error:
            raise Unavailable(f"the server cannot store outputs: {error.strerror}.") from None

    def has(self, allocation: str) -> bool:
        return (self._folder / f"{allocation}.tar").exists()

    def latest(self, rank: int) -> Path | None:
        return next(reversed(self._of_rank(rank)), None)

    def _of_rank(self, rank: int) -> list[Path]:
        found = sorted((self._numbers(path.stem), path) for path in self._folder.glob("*.tar"))
        return [path for numbers, path in found if numbers[2] == rank]

    def _numbers(self, allocation: str) -> list[int]:
        """Its attempt, serial and rank."""
        return [int(part) for part in allocation.removeprefix(f"{self._folder.name}-").split("-")]
