"""A named data set or model: where it lives, how large it is, and what moving it costs."""

import hashlib
import json
import re
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Mebibytes, Name, Section, Text, Texts, as_list
from tidelane.model.specs.money import Micros

SITE_LABEL = "site"
MAX_SOURCES = 16
MAX_DATASETS_OF_WORKLOAD = 32

SourceKind = Literal["path", "s3", "hf"]
_LOCATIONS: dict[SourceKind, str] = {
    "path": r"/[^:,\n]*",
    "s3": r"s3://[\w.-]{3,255}(/.*)?",
    "hf": r"hf://(datasets/)?\w[\w.-]*(/\w[\w.-]*)?",
}
_CREDENTIALS: dict[SourceKind, tuple[str, ...]] = {
    "path": (),
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    "hf": ("HF_TOKEN",),
}
_ONLY_FOR = {
    "endpoint": ("s3", "hf"),
    "include": ("s3", "hf"),
    "checksums": ("s3",),
    "region": ("s3",),
    "revision": ("hf",),
}


def kind_of(location: str) -> SourceKind:
    return "path" if location.startswith("/") else "s3" if location.startswith("s3:") else "hf"


def variable_of(dataset: str) -> str:
    """The variable in which work finds the folder of a data set."""
    return "TIDELANE_DATA_" + re.sub(r"[^A-Z0-9]", "_", dataset.upper())


def _check_location(location: str) -> str:
    if not re.fullmatch(_LOCATIONS[kind_of(location)], location):
        raise ValueError(
            "it is not a location. Write /a/folder, s3://bucket/prefix, hf://owner/model or "
            "hf://datasets/owner/name."
        )
    return location


def _check_endpoint(url: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", url):
        raise ValueError("it is not a plain URL. Write it like https://minio.example.com:9000.")
    return url


class Source(Section):
    location: Annotated[Text, AfterValidator(_check_location)]
    """`/a/folder`, `s3://bucket/prefix`, `hf://owner/model` or `hf://datasets/owner/name`."""
    site: Text | None = None
    """The `site` label of the nodes that it is near. A folder without one is on every node."""
    price: Micros = 0
    """Per GiB that a node at another site fetches."""
    speed: Annotated[Mebibytes, Field(gt=0)] = 100
    """What a node at another site fetches in a second. It is used for estimates only."""
    endpoint: Annotated[Text, AfterValidator(_check_endpoint)] | None = None
    """The URL of an S3 server other than Amazon's, or of a mirror of Hugging Face."""
    region: Annotated[Text, Field(pattern=r"^[A-Za-z0-9-]{1,63}$")] | None = None
    """Of the bucket."""
    revision: Text | None = None
    """A branch, tag or commit of the repository. The default is `main`."""
    include: Texts = ()
    """Patterns of the files to fetch, such as `*.safetensors`. The default is every file."""
    checksums: bool = True
    """False checks only sizes, for an S3 server whose ETags look like MD5s and are not."""
    secrets: dict[Text, Name] = Field(default_factory=dict)
    """Credentials from the secrets of whoever applies it, as `AWS_ACCESS_KEY_ID: secret-name`."""

    @property
    def kind(self) -> SourceKind:
        return kind_of(self.location)

    @field_validator(*_ONLY_FOR)
    @classmethod
    def _is_for_this_kind(cls, value: object, info: ValidationInfo) -> object:
        location = info.data.get("location")
        if location and kind_of(location) not in _ONLY_FOR[str(info.field_name)]:
            raise ValueError(f"it means nothing for {location[:80]}. Remove it.")
        return value

    @field_validator("secrets")
    @classmethod
    def _are_credentials(cls, secrets: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        if not (location := info.data.get("location")):
            return secrets
        known = _CREDENTIALS[kind_of(location)]
        if unknown := sorted(secrets.keys() - set(known)):
            hint = f"Use {', '.join(known)}." if known else "A folder needs none."
            raise ValueError(f'"{unknown[0][:80]}" is not a credential for it. {hint}')
        if secrets and (missing := [name for name in known[:2] if name not in secrets]):
            raise ValueError(f"{missing[0]} is missing. Add it.")
        return secrets


def _as_sources(value: object) -> list[object]:
    return [{"location": each} if isinstance(each, str) else each for each in as_list(value)]


class DatasetSpec(Spec):
    type: Literal["dataset"] = "dataset"
    sources: Annotated[
        tuple[Source, ...],
        BeforeValidator(_as_sources),
        Field(min_length=1, max_length=MAX_SOURCES),
    ]
    """The places that hold the same files. Each node uses the nearest."""
    size: Annotated[Mebibytes, Field(gt=0)]
    """The room that a copy is given in a node's cache. A larger one is not fetched."""
    version: Text = ""
    """Change it when the files have changed, and nodes fetch them anew."""
    sites: Texts = ()
    """The only sites at which work may use it. The default is every site that can reach it."""
    members: Texts | None = None
    """The users and groups whose work may name it. Without this it is open to all."""

    @cached_property
    def by_key(self) -> dict[str, Source]:
        """The sources that nodes fetch from. A key names one set of files, and a cache's folder."""
        return {self._key(source): source for source in self.sources if source.kind != "path"}

    @cached_property
    def usable_sites(self) -> frozenset[str] | None:
        """Where work can use it; None for anywhere."""
        if self.by_key or any(source.site is None for source in self.sources):
            return frozenset(self.sites) or None
        near = frozenset(source.site for source in self.sources if source.site)
        return near.intersection(self.sites) if self.sites else near

    @cached_property
    def folders(self) -> dict[str | None, str]:
        return {each.site: each.location for each in self.sources[::-1] if each.kind == "path"}

    def folder_at(self, site: str | None) -> str | None:
        """The folder that the nodes of a site read in place, if they have one."""
        return self.folders.get(site) or self.folders.get(None)

    def _key(self, source: Source) -> str:
        place = source.location, source.endpoint, source.revision, source.include
        digest = hashlib.sha256(json.dumps([self.name, self.version, *place]).encode()).hexdigest()
        return f"{re.sub(r'[^A-Za-z0-9]', '-', self.name)[:40]}-{digest[:16]}"


def _check_bucket(location: str) -> str:
    if not re.fullmatch(_LOCATIONS["s3"], location):
        raise ValueError("it is not a place in a bucket. Write it like s3://bucket/prefix.")
    return location


BucketLocation = Annotated[Text, AfterValidator(_check_bucket)]


def _check_variables_differ(names: tuple[str, ...]) -> tuple[str, ...]:
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(variable_of(name), name)) != name:
            raise ValueError(f"{other} and {name} would share {variable_of(name)}. Rename one.")
    return tuple(seen.values())


DatasetNames = Annotated[
    tuple[Name, ...],
    BeforeValidator(as_list),
    Field(max_length=MAX_DATASETS_OF_WORKLOAD),
    AfterValidator(_check_variables_differ),
]
