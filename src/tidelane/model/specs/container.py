"""The fields of a workload that runs in a container."""

import re
from pathlib import PurePosixPath
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, field_validator

from tidelane.model.specs.fields import Mebibytes, Section, Text, Texts


class Volume(NamedTuple):
    source: str
    """A path on the node, or the name of a volume: on Kubernetes, of a PersistentVolumeClaim."""
    target: str
    read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> "Volume":
        match = re.fullmatch(r"(/[^:,]*|[A-Za-z0-9][\w.-]*):(/[^:,]+)(?::(ro|rw))?", text)
        if not match or ".." in (*PurePosixPath(match[1]).parts, *PurePosixPath(match[2]).parts):
            raise ValueError(
                f"{text[:200]!r} is not a volume. Write /on/the/node:/in/the/container or "
                "NAME:/in/the/container, with :ro at the end to make it read-only."
            )
        return cls(match[1], match[2], match[3] == "ro")

    @property
    def on_host(self) -> bool:
        return self.source.startswith("/")


def _check_image(image: str) -> str:
    if not re.fullmatch(r"\w[\w.:/@+-]{0,511}", image, re.ASCII):
        raise ValueError(f"{image[:200]!r} is not an image. Write it like pytorch/pytorch:2.5.1.")
    return image


Image = Annotated[Text, AfterValidator(_check_image)]


class ContainerFields(Section):
    image: Image | None = None
    """The container image to run in."""
    volumes: Texts = ()
    """Mounts, each `SOURCE:TARGET[:ro]`. A source is a path on the node or a named volume."""
    shared_memory: Mebibytes | None = None
    """The size of `/dev/shm`, which PyTorch's data loaders and NCCL need."""

    @field_validator("volumes")
    @classmethod
    def _are_volumes(cls, volumes: tuple[str, ...]) -> tuple[str, ...]:
        targets = [PurePosixPath(Volume.parse(text).target) for text in volumes]
        if len(set(targets)) < len(targets):
            raise ValueError("two of them have the same target. Give each its own.")
        return volumes

    def mounts(self) -> list[Volume]:
        return [Volume.parse(text) for text in self.volumes]
