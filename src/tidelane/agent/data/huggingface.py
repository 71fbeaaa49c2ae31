"""A Hugging Face repository at one commit.

The library lists it. Its own download begins anew after a restart, so files are read by range.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, RepoFile, get_session, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from tidelane.agent.data.remote import CHUNK_BYTES, Cut, RemoteFile, digest_of
from tidelane.model.errors import TidelaneError

TIMEOUT_S = 60
_SHA256_LENGTH = 64


class Repository:
    def __init__(
        self, location: str, endpoint: str | None, revision: str | None, token: str | None
    ) -> None:
        self._location, self._endpoint, self._revision = location, endpoint, revision
        path = location.removeprefix("hf://")
        self._id = path.removeprefix("datasets/")
        self._type = "model" if self._id == path else "dataset"
        self._token = token or False

    def files(self) -> list[RemoteFile]:
        api = HfApi(self._endpoint, self._token)
        with self._in_words():
            self._revision = api.repo_info(
                self._id, revision=self._revision, repo_type=self._type, timeout=TIMEOUT_S
            ).sha
            tree = api.list_repo_tree(
                self._id, recursive=True, revision=self._revision, repo_type=self._type
            )
            return [
                RemoteFile(each.path, each.size, each.lfs.sha256 if each.lfs else each.blob_id)
                for each in tree
                if isinstance(each, RepoFile)
            ]

    def read(self, file: RemoteFile, offset: int) -> Iterator[bytes]:
        url = hf_hub_url(
            self._id,
            file.name,
            repo_type=self._type,
            revision=self._revision,
            endpoint=self._endpoint,
        )
        headers = build_hf_headers(token=self._token) | {"Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={offset}-"} if offset else {}
        asking = get_session().stream(
            "GET", url, headers=headers, timeout=TIMEOUT_S, follow_redirects=True
        )
        with self._in_words(), asking as answer:
            hf_raise_for_status(answer)
            repeated = 0 if answer.status_code == httpx2.codes.PARTIAL_CONTENT else offset
            for chunk in answer.iter_bytes(CHUNK_BYTES):
                yield chunk[repeated:]
                repeated = max(repeated - len(chunk), 0)

    def matches(self, file: RemoteFile, path: Path) -> bool:
        if len(file.tag) == _SHA256_LENGTH:
            return digest_of(path, "sha256") == file.tag
        return digest_of(path, "sha1", b"blob %d\0" % file.size) == file.tag

    @contextmanager
    def _in_words(self) -> Iterator[None]:
        """The library's messages hold signed URLs."""
        try:
            yield
        except RevisionNotFoundError:
            raise TidelaneError(f"{self._location}: it has no such revision") from None
        except HfHubHTTPError as error:
            status, reason = error.response.status_code, "the hub refused the request"
            if status in (401, 403, 404):
                reason = "there is no such repository or file, or HF_TOKEN does not open it"
            raise TidelaneError(f"{self._location}: {reason} ({status})") from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            raise Cut(f"{self._location}: the hub cannot be reached") from None
        except httpx2.TransportError:
            raise Cut(f"{self._location}: the connection to the hub broke") from None
