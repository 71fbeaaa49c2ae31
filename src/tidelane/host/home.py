"""The state folder, and how a program finds its server."""

import fcntl
import json
import os
import pwd
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tidelane.model.errors import Refused, TidelaneError, Unavailable

LOCAL = "local"
"""The name of the cluster in `client.json`."""


def home() -> Path:
    if given := os.environ.get("TIDELANE_HOME"):
        return Path(given).expanduser().absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "tidelane"


def default_database() -> str:
    return f"sqlite:///{home() / 'tidelane.db'}"


def unix_user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid-{os.getuid()}"


def claim(folder: Path, role: str) -> None:
    """Make a folder and keep it to this process. The kernel frees the lock however it ends."""
    try:
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder != home():
            private_folder(folder)
        lock = os.open(folder / f"{role}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise TidelaneError(
            f"cannot use the state folder {folder}: {error.strerror}. Set TIDELANE_HOME to another."
        ) from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.read(lock, 32).decode()
        os.close(lock)
        raise TidelaneError(
            f"another {role} (process {holder}) uses the state folder {folder}. "
            "Stop it, or set TIDELANE_HOME to another."
        ) from None
    with suppress(OSError):  # The id is only for that message, and the disk may be full.
        os.ftruncate(lock, os.pwrite(lock, str(os.getpid()).encode(), 0))


def private_folder(folder: Path) -> Path:
    """For those inside the state folder, which keeps its mode: it may have other uses."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    close_to_others(folder)
    return folder


def close_to_others(path: Path) -> None:
    # What belongs to another user, as on a volume that Kubernetes has prepared, is theirs to set.
    with suppress(FileNotFoundError):
        if (found := path.stat()).st_mode & 0o077 and os.geteuid() in (0, found.st_uid):
            path.chmod(found.st_mode & 0o700)


def write_private(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, and other users see neither."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
    draft.replace(path)


@dataclass(frozen=True)
class Access:
    url: str
    token: str = field(repr=False)
    ca_file: str | None = None
    """Certificates to trust in place of the system's."""
    others: tuple[str, ...] = ()
    """More servers of the same cluster, to try when this one is gone."""

    @classmethod
    def to(cls, urls: str) -> "Access":
        """From one URL, or several with commas between them. It has no token yet."""
        url, *others = (each.strip().rstrip("/") for each in urls.split(","))
        return cls(url, "", others=tuple(filter(None, others)))

    def save(self) -> None:
        fields = {name: value for name, value in vars(self).items() if value}
        write_private(home() / "client.json", json.dumps(fields).encode())


def saved_access() -> Access | None:
    try:
        saved = json.loads((home() / "client.json").read_bytes())
        return Access(str(saved["url"]), str(saved["token"]), saved.get("ca_file"))
    except (OSError, ValueError, KeyError, TypeError):
        return None


@dataclass(frozen=True)
class Clusters:
    """Those that the user has logged in to."""

    current: str = LOCAL
    by_name: dict[str, Access] = field(default_factory=dict)

    @classmethod
    def load(cls) -> "Clusters":
        try:
            saved = json.loads((path := home() / "clusters.json").read_bytes())
            by_name = {
                name: replace(Access.to(each["url"]), token=each["token"], ca_file=each["ca_file"])
                for name, each in saved["clusters"].items()
            }
            return cls(saved["current"], by_name)
        except OSError:
            return cls()
        except (ValueError, KeyError, TypeError, AttributeError):
            raise TidelaneError(f"{path} is damaged. Remove it, and log in again.") from None

    def save(self) -> None:
        clusters = {
            name: {"url": ",".join((a.url, *a.others)), "token": a.token, "ca_file": a.ca_file}
            for name, a in self.by_name.items()
        }
        text = json.dumps({"current": self.current, "clusters": clusters}, indent=2)
        try:
            home().mkdir(mode=0o700, parents=True, exist_ok=True)
            write_private(home() / "clusters.json", text.encode())
        except OSError as error:
            raise TidelaneError(f"cannot write to {home()}: {error.strerror}.") from None

    @property
    def chosen(self) -> str:
        return os.environ.get("TIDELANE_CLUSTER") or self.current

    def named(self, name: str) -> Access:
        if name not in self.by_name:
            raise Refused(f'you have not logged in to "{name}". See "tidelane clusters".')
        return self.by_name[name]


def find_access(
    url: str | None = None, token: str | None = None, clusters: Clusters | None = None
) -> Access:
    """For a user: the server that is named, or else the current cluster, or else the local one."""
    clusters, url = clusters or Clusters.load(), url or os.environ.get("TIDELANE_URL")
    if not url and clusters.chosen != LOCAL:
        chosen = clusters.named(clusters.chosen)
        return _access(",".join((chosen.url, *chosen.others)), token, [chosen])
    return _access(url, token, [saved_access(), *clusters.by_name.values()])


def daemon_access() -> Access:
    """For an agent or a gateway, which must not follow its user's logins to another cluster."""
    return _access(os.environ.get("TIDELANE_URL"), None, [saved_access()])


def _access(urls: str | None, token: str | None, saved: list[Access | None]) -> Access:
    wanted = Access.to(urls or (saved[0].url if saved[0] else ""))
    if not wanted.url:
        raise Unavailable(
            f'no server has run in {home()}. Start one with "tidelane up", log in to one with '
            '"tidelane login", or set TIDELANE_URL.'
        )
    # A saved token goes only to the server that issued it.
    own = next((a for a in saved if a and a.url in (wanted.url, *wanted.others)), wanted)
    token = (token or os.environ.get("TIDELANE_TOKEN") or own.token).strip()
    if not (token and token.isascii() and token.isprintable()):
        raise TidelaneError(f"there is no usable token for {wanted.url}. Set TIDELANE_TOKEN.")
    return replace(wanted, token=token, ca_file=os.environ.get("TIDELANE_CA_FILE") or own.ca_file)
