"""The container options that Pyxis adds to Slurm, in the forms of a job spec."""

from __future__ import annotations

import re


def image_of(text: str) -> str:
    """`docker://nvcr.io#nvidia/pytorch:24.01` as Podman and Docker name it."""
    if text.startswith(("/", ".")) or text.endswith((".sqsh", ".squashfs", ".sif")):
        raise ValueError("an image in a file cannot be run. Push it to a registry, and name that")
    return re.sub(r"\A(?:docker://)?(?:[^@/#:]+@(?=[^@/]+#))?", "", text).replace("#", "/", 1)


def check_image(of_step: str, of_job: str) -> None:
    if of_step != of_job:
        runs_in = f"runs in {of_job}" if of_job else "has none"
        raise ValueError(f"a step has the image of its job, which {runs_in}. Give it to sbatch")


def volumes_of(text: str) -> list[str]:
    """`SOURCE[:TARGET[:FLAGS]]`, joined by commas."""
    volumes = []
    for mount in filter(None, text.split(",")):
        source, target, flags = [*mount.split(":", 2), "", ""][:3]
        volumes.append(f"{source}:{target or source}{':ro' * ('ro' in flags.split('+'))}")
    return volumes
