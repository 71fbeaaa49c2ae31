"""A prefix of an S3 bucket, through boto3."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import boto3
import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from tidelane.agent.data.remote import CHUNK_BYTES, Cut, RemoteFile, digest_of
from tidelane.model.errors import TidelaneError

_REFUSALS = {
    "NoSuchBucket": "there is no such bucket",
    "NoSuchKey": "an object is missing",
    "InvalidAccessKeyId": "the server does not know the access key",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "ExpiredToken": "the credentials have expired",
    "AccessDenied": "access is denied",
    "PreconditionFailed": "an object changed while it was being read",
}
_BROKEN = (exceptions.HTTPClientError, exceptions.IncompleteReadError, urllib3.exceptions.HTTPError)


@contextmanager
def in_words(location: str) -> Iterator[None]:
    """A server's own message may quote the request, and so a key. Only its code is passed on."""
    try:
        yield
    except exceptions.ClientError as error:
        code = str(error.response.get("Error", {}).get("Code"))[:60]
        refusal = _REFUSALS.get(code, "the server refused the request")
        raise TidelaneError(f"{location}: {refusal} ({code})") from None
    except exceptions.SSLError:
        raise TidelaneError(f"{location}: its server's certificate is not trusted") from None
    except exceptions.ConnectionError:
        raise Cut(f"{location}: its server cannot be reached") from None
    except _BROKEN:
        raise Cut(f"{location}: the connection to its server broke") from None
    except exceptions.BotoCoreError as error:
        raise TidelaneError(f"{location}: {error}") from None


class Bucket:
    """Without credentials it uses those that boto3 finds, and else asks as anyone may."""

    def __init__(
        self,
        location: str,
        endpoint: str | None = None,
        region: str | None = None,
        credentials: Mapping[str, str] | None = None,
    ) -> None:
        self.location = location
        self.name, _, self.prefix = location.removeprefix("s3://").partition("/")
        self._folder = self.prefix.rstrip("/") + "/" if self.prefix else ""
        keys: dict[str, Any] = {name.lower(): value for name, value in (credentials or {}).items()}
        with in_words(location):
            session = boto3.Session(region_name=region, **keys)
            config = Config(
                signature_version=None if session.get_credentials() else UNSIGNED,
                connect_timeout=10,
                read_timeout=60,
                retries={"mode": "standard", "total_max_attempts": 2},
                max_pool_connections=32,
                # Servers other than Amazon's may not know the newer checksums.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
            self.client = session.client("s3", endpoint_url=endpoint, config=config)

    def key_of(self, name: str) -> str:
        return self._folder + name

    def files(self) -> list[RemoteFile]:
        """Those below its prefix, or else the one object of that name."""
        found = self._listed(self._folder)
        if not found and self.prefix and not self.prefix.endswith("/"):
            self._folder = self.prefix[: self.prefix.rfind("/") + 1]
            alike = self._listed(self.prefix, MaxItems=1)
            found = [file for file in alike if self.key_of(file.name) == self.prefix]
        return found

    def read(self, file: RemoteFile, offset: int) -> Iterator[bytes]:
        rest = {"Range": f"bytes={offset}-"} if offset else {}
        with in_words(self.location):
            answer = self.client.get_object(**self._object(file), **rest)
            with closing(answer["Body"]) as body:
                yield from body.iter_chunks(CHUNK_BYTES)

    def matches(self, file: RemoteFile, path: Path) -> bool | None:
        """An ETag is the MD5 of the object, or of its parts' MD5s, unless KMS has encrypted it."""
        if not (etag := re.fullmatch(r'"?(([0-9a-f]{32})(?:-(\d+))?)"?', file.tag)):
            return None
        if not etag[3]:
            if digest_of(path, "md5") == etag[2]:
                return True
        else:
            parts = range(1, int(etag[3]) + 1)
            even = [self._head(file, PartNumber=1)["ContentLength"]] * len(parts)
            uneven = (self._head(file, PartNumber=part)["ContentLength"] for part in parts)
            if any(_etag_of_parts(path, sizes) == etag[2] for sizes in (even, uneven)):
                return True
        return None if "kms" in self._head(file).get("ServerSideEncryption", "") else False

    def _listed(self, prefix: str, **paging: int) -> list[RemoteFile]:
        with in_words(self.location):
            pages = self.client.get_paginator("list_objects_v2").paginate(
                Bucket=self.name, Prefix=prefix, PaginationConfig=paging
            )
            return [
                RemoteFile(each["Key"].removeprefix(self._folder), each["Size"], each["ETag"])
                for page in pages
                for each in page.get("Contents", ())
                if not each["Key"].endswith("/")
            ]

    def _head(self, file: RemoteFile, **part: int) -> Any:
        with in_words(self.location):
            return self.client.head_object(**self._object(file), **part)

    def _object(self, file: RemoteFile) -> dict[str, str]:
        unchanged = {"IfMatch": file.tag} if file.tag else {}
        return {"Bucket": self.name, "Key": self.key_of(file.name), **unchanged}


def _etag_of_parts(path: Path, sizes: Iterable[int]) -> str:
    whole = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        for size in sizes:
            part, left = hashlib.md5(usedforsecurity=False), size
            while left and (chunk := file.read(min(left, CHUNK_BYTES))):
                part.update(chunk)
                left -= len(chunk)
            whole.update(part.digest())
    return whole.hexdigest()
