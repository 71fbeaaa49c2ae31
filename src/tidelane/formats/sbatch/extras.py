"""The options that choose a job's nodes, its container and its mail, into fields of its spec."""

from collections.abc import Mapping, Sequence
from typing import Any

from tidelane.batch.pyxis import check_image, image_of, volumes_of
from tidelane.formats.hostlists import expand
from tidelane.formats.sbatch.options import Option
from tidelane.formats.sbatch.shape import read
from tidelane.model.specs.notify import is_address

_ENDINGS = ("succeeded", "failed", "cancelled")
_MAIL_TYPES = {
    "BEGIN": ("started",),
    "END": _ENDINGS,
    "FAIL": ("failed",),
    "REQUEUE": ("evicted",),
    "TIME_LIMIT": ("failed",),
    "ALL": ("started", *_ENDINGS, "evicted"),
}


def node_choice(options: Mapping[str, Option], nodes: int, warnings: list[str]) -> dict[str, Any]:
    listed, excluded = (
        read(options[name], expand) if name in options else [] for name in ("nodelist", "exclude")
    )
    if both := set(listed) & set(excluded):
        raise options["exclude"].refuse(f"{min(both)} is in --nodelist too. Keep it in one.")
    if 0 < len(set(listed)) < nodes:
        message = f"the job runs only on those listed, and it needs {nodes}. List them all."
        raise options["nodelist"].refuse(message)
    if exclusive := options.get("exclusive"):
        if exclusive.value not in ("", "user", "mcs", "topo"):
            raise exclusive.refuse(f"{exclusive.value[:40]!r} is not a choice. Remove the value.")
        warnings.append("--exclusive: it books every GPU and core of its nodes.")
    return {"node_list": listed, "exclude_nodes": excluded, "exclusive": bool(exclusive) or None}


def mail(options: Mapping[str, Option], warnings: list[str]) -> dict[str, Any]:
    if "mail-type" not in options:
        return {}
    types = options["mail-type"].value.upper().split(",")
    when = list(dict.fromkeys(event for each in types for event in _MAIL_TYPES.get(each, ())))
    if others := [each for each in types if each not in (*_MAIL_TYPES, "ARRAY_TASKS", "NONE")]:
        warnings.append(f"--mail-type: ignoring {', '.join(others)[:80]}.")
    users = options["mail-user"].value.split(",") if "mail-user" in options else []
    if not all(map(is_address, users)):
        # Scripts are often copied with a placeholder here, and Slurm runs them.
        warnings.append("--mail-user is not an e-mail address, so no mail is sent.")
        return {}
    if not when or "NONE" in types:
        return {}
    notify = {"when": when, "email": users, "each_job": "ARRAY_TASKS" in types}
    return {"notify": {field: value for field, value in notify.items() if value}}


def container(
    options: Mapping[str, Option], of_steps: Sequence[Option], warnings: list[str]
) -> dict[str, Any]:
    """A job has one container, so the image of its steps becomes that of the script too."""
    given = [options[name] for name in ("container-image", "container-mounts") if name in options]
    image = read(options["container-image"], image_of) if "container-image" in options else ""
    for step in (each for each in of_steps if each.name == "container-image"):
        try:
            wanted = image_of(step.value)
            check_image(wanted, image or wanted)
        except ValueError as error:
            warnings.append(f"{step.place}: this srun will fail. --container-image: {error}.")
        else:
            if not image:
                warnings.append(f"{step.place}: the whole script runs in {wanted}, not only srun.")
            image = wanted
    if not image:
        if given:
            raise given[0].refuse("there is no container. Add --container-image.")
        return {}
    mounts = (each.value for each in (*given, *of_steps) if each.name == "container-mounts")
    return {"image": image, "volumes": list(dict.fromkeys(volumes_of(",".join(mounts))))}
