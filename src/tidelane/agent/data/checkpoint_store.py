"""A job's checkpoint folder in a bucket: its files by content, and one manifest that names them.

The manifest is written last, so the bucket always holds one whole state of the folder.
"""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from stat import S_ISLNK, S_ISREG

import msgspec
from msgspec.structs import replace

from tidelane.agent.data.download import download
from tidelane.agent.data.remote import RemoteFile, check_inside, digest_of
from tidelane.agent.data.s3 import Bucket, in_words
from tidelane.model.errors import TidelaneError

MANIFEST = "manifest.json"
SILENT_S = 45.0
"""A writer that has not renewed the manifest for so long is taken for dead."""
FILES_AT_ONCE = 4
_PARTIAL = ".tidelane-partial"

Listing = dict[str, tuple[int, int]]
"""By name, each file's size and the time at which it was last written."""


class Saved(msgspec.Struct, frozen=True, omit_defaults=True):
    size: int
    modified_ns: int
    sha256: str = ""
    link: str = ""


class Manifest(msgspec.Struct, frozen=True):
    attempt: int = -1
    writing: bool = False
    """That attempt of the job may still send more."""
    files: dict[str, Saved] = {}
    since_ns: int = 0
    """When the attempt that saved those files began."""


class Superseded(TidelaneError):
    """A later attempt of the job has taken over."""


def listing(folder: Path) -> Listing:
    def entries() -> Iterator[tuple[str, tuple[int, int]]]:
        for parent, folders, files in os.walk(folder):
            for path in (Path(parent, name) for name in (*folders, *files)):
                with suppress(FileNotFoundError):
                    stat = path.lstat()
                    if (S_ISREG(stat.st_mode) or S_ISLNK(stat.st_mode)) and path.suffix != _PARTIAL:
                        yield str(path.relative_to(folder)), (stat.st_size, stat.st_mtime_ns)

    return dict(entries())


class CheckpointStore:
    def __init__(self, bucket: Bucket, folder: Path, attempt: int) -> None:
        self._bucket, self._folder, self._attempt = bucket, folder, attempt
        self._manifest, self._lock = Manifest(), threading.Lock()
        self._since_ns = time.time_ns()

    def restore(self) -> int:
        """Wait for the last attempt's node to finish sending, and fetch what is newer than here.

        Returns how many files that was.
        """
        manifest, age_s = self._read()
        while manifest.writing and manifest.attempt < self._attempt and age_s < SILENT_S:
            time.sleep(0.5)
            manifest, age_s = self._read()
        self._manifest, here = manifest, listing(self._folder)
        newer = [n for n, f in manifest.files.items() if f.modified_ns > here.get(n, (0, -1))[1]]
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            list(pool.map(self._restore, newer))
        return len(newer)

    def remove_outdated(self) -> None:
        """Remove what an earlier stay on this node left, and the job has since done without."""
        for name, (_, modified_ns) in listing(self._folder).items():
            if name not in self._manifest.files and modified_ns < self._manifest.since_ns:
                (self._folder / name).unlink(missing_ok=True)
                with suppress(OSError):  # At the first folder that is not empty.
                    for parent in Path(name).parents[:-1]:
                        (self._folder / parent).rmdir()

    def renew(self, **changes: object) -> None:
        """Write the manifest as this attempt's."""
        with self._lock:
            if self._read()[0].attempt > self._attempt:
                raise Superseded("a later start of the job has taken over")
            manifest = replace(self._manifest, attempt=self._attempt, **changes)
            with in_words(self._bucket.location):
                self._bucket.client.put_object(
                    **self._object(MANIFEST), Body=msgspec.json.encode(manifest)
                )
            self._manifest = manifest

    def save(self, files: Listing) -> None:
        """Nothing is replaced if the folder is empty, or changes while it is being sent."""
        before = self._manifest.files
        if not files or files == {name: (f.size, f.modified_ns) for name, f in before.items()}:
            return
        with suppress(FileNotFoundError), ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            saved = dict(zip(files, pool.map(self._save, files, files.values()), strict=True))
            if listing(self._folder) == files:
                self.renew(files=saved, since_ns=self._since_ns)
        self._remove_unnamed()

    def _save(self, name: str, stat: tuple[int, int]) -> Saved:
        path, known = self._folder / name, self._manifest.files.get(name)
        if known and (known.size, known.modified_ns) == stat:
            return known
        if path.is_symlink():
            return Saved(*stat, link=os.readlink(path))
        saved = Saved(*stat, digest_of(path, "sha256"))
        if not (known and known.sha256 == saved.sha256):
            target = self._object(_stored_name(name, saved))
            with in_words(self._bucket.location), path.open("rb") as file:
                self._bucket.client.upload_fileobj(file, **target)
        return saved

    def _restore(self, name: str) -> None:
        check_inside(name)
        saved, path = self._manifest.files[name], self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # The members of a gang may share the folder.
        partial = path.with_name(f".{os.urandom(8).hex()}{_PARTIAL}")
        try:
            if saved.link:
                partial.symlink_to(saved.link)
            else:
                file = RemoteFile(_stored_name(name, saved), saved.size, "")
                download(
                    self._bucket, file, partial, lambda p: digest_of(p, "sha256") == saved.sha256
                )
            os.utime(partial, ns=(saved.modified_ns,) * 2, follow_symlinks=False)
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)

    def _remove_unnamed(self) -> None:
        stored = self._bucket.files()
        self.renew()  # Or what a later attempt has sent would count as unnamed.
        named = {MANIFEST, *(_stored_name(*each) for each in self._manifest.files.items())}
        with in_words(self._bucket.location):
            for file in stored:
                if file.name not in named:
                    self._bucket.client.delete_object(**self._object(file.name))

    def _read(self) -> tuple[Manifest, float]:
        """With its age, by the bucket's own clock."""
        client = self._bucket.client
        with in_words(self._bucket.location):
            try:
                answer = client.get_object(**self._object(MANIFEST))
            except client.exceptions.NoSuchKey:
                return Manifest(), 0
            body = answer["Body"].read()
        now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
        try:
            manifest = msgspec.json.decode(body, type=Manifest)
        except msgspec.DecodeError:
            raise TidelaneError(f"{self._bucket.location}: its {MANIFEST} is damaged") from None
        return manifest, (now - answer["LastModified"]).total_seconds()

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket.name, "Key": self._bucket.key_of(name)}


def _stored_name(name: str, saved: Saved) -> str:
    return f"{saved.sha256[:16]}/{name}"
