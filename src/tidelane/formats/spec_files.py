"""Spec files and folders of them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from tidelane.formats.text import MIB, place_of, read_text
from tidelane.formats.topology import Topology, read_topology
from tidelane.formats.yaml_tree import Tree, read_trees
from tidelane.model.errors import Problem, Refused
from tidelane.model.specs.base import Spec
from tidelane.model.specs.node import NodeSpec
from tidelane.model.specs.parsing import parse_spec, revised
from tidelane.model.specs.workloads import WorkloadSpec

MAX_FILE_BYTES = 4 * MIB
_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Document:
    spec: Spec
    tree: Tree
    folder: Path
    """What its relative paths are relative to."""

    def locate(self, problem: Problem) -> Problem:
        return replace(problem, place=self.tree.place(problem.field))


def read_specs(paths: Iterable[Path], *, runnable: bool = True) -> list[Document]:
    """Raises `Refused` with the problems of every file. Scenarios need not be `runnable`."""
    documents: list[Document] = []
    problems: list[Problem] = []
    for path in [file for given in paths for file in _files(given)]:
        try:
            trees = list(read_trees(read_text(path, MAX_FILE_BYTES), place_of(path)))
        except Refused as refusal:
            problems += refusal.problems
            continue
        if runnable and (tree := next(filter(_is_only_simulated, trees), None)):
            message = (
                "this file is a scenario for the simulator, and cannot be applied. "
                'Check and play it with "tidelane simulate".'
            )
            problems.append(Problem(message, place=tree.place("type")))
            continue
        for tree in trees:
            try:
                documents.append(_document(tree, Path(os.path.abspath(path)).parent, runnable))
            except Refused as refusal:
                problems += (replace(p, place=tree.place(p.field)) for p in refusal.problems)
    problems += _repeats(documents)
    if problems:
        raise Refused(*problems)
    if not documents:
        message = 'there is no spec in it. Start one with "type: job".'
        raise Refused(Problem(message, place=", ".join(map(place_of, paths))))
    return documents


def located(refusal: Refused, documents: Sequence[Document]) -> Refused:
    """The server's refusal of these documents, with files and lines."""
    return Refused(
        *(p if p.document is None else documents[p.document].locate(p) for p in refusal.problems)
    )


def to_yaml(specs: Iterable[dict[str, Any]]) -> str:
    yaml, text = YAML(), StringIO()
    yaml.width = 4096
    yaml.dump_all(list(specs), text)
    return text.getvalue()


def _files(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() in _SUFFIXES and file.is_file()
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


def _is_only_simulated(tree: Tree) -> bool:
    given = tree.data if isinstance(tree.data, Mapping) else {}
    pretends = "simulate" in given and not ("run" in given or "image" in given)
    return pretends or given.get("type") == "simulation"


def _document(tree: Tree, folder: Path, runnable: bool) -> Document:
    spec = parse_spec(tree.data)
    if runnable:
        spec.check_runnable()
    if isinstance(spec, WorkloadSpec) and (spec.workdir or not spec.image):
        workdir = folder / os.path.expanduser(spec.workdir or ".")
        spec = revised(spec, workdir=os.path.normpath(workdir))
    if isinstance(spec, NodeSpec) and spec.topology:
        links, numa = _topology(folder / spec.topology)
        spec = revised(spec, links=links, numa=spec.numa or numa or None, topology=None)
    return Document(spec, tree, folder)


def _topology(path: Path) -> Topology:
    try:
        return read_topology(path)
    except Refused as refusal:
        raise Refused(Problem(str(refusal), "topology")) from None


def _repeats(documents: Iterable[Document]) -> list[Problem]:
    first: dict[tuple[str, str], Document] = {}
    problems = []
    for document in documents:
        spec = document.spec
        kind = "workload" if isinstance(spec, WorkloadSpec) else spec.type
        if (other := first.setdefault((kind, spec.name), document)) is not document:
            message = f'"{spec.name}" is also the name at {other.tree.place("name")}. Rename one.'
            problems.append(document.locate(Problem(message, "name")))
    return problems
