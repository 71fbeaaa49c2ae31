"""YAML 1.2 and JSON into plain data, with the line of every field."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from tidelane.model.errors import Problem, Refused

MAX_DEPTH = 32
MAX_VALUES = 200_000
"""Counted with aliases expanded, since a few lines of them can stand for billions of values."""
_USUAL_CAUSES = {
    "(?:^ *|:)\xa0": "has a no-break space, as web pages do. Type a plain one in its place.",
    r"^[ \t]*//": 'is a comment of the wrong kind. Start it with "#".',
}


@dataclass
class Tree:
    data: Any
    source: str
    lines: dict[str, int] = field(default_factory=dict)
    """By dotted path; the empty path is the document itself."""

    def place(self, path: str = "") -> str:
        while path not in self.lines:
            path = path.rpartition(".")[0]
        return f"{self.source}:{self.lines[path]}"


def read_trees(text: str, source: str) -> Iterator[Tree]:
    """Each document of a file. A list at the top counts as one document for each item."""
    # Parsing this many would take seconds, so they are counted first, in a rough and quick way.
    if text.count("\n") + text.count(",") > MAX_VALUES:
        message = f"it is above the limit of {MAX_VALUES} values, counting lines and commas."
        raise Refused(Problem(f"{message} Split it.", place=source))
    if re.search(rf"(?:[\[{{]\s*+){{{2 * MAX_DEPTH}}}", text):
        raise Refused(Problem(f"it nests past the limit of {MAX_DEPTH}.", place=source))
    reader = _Reader(source)
    try:
        for node in YAML(typ="safe", pure=True).compose_all(text):
            reader.count(node)
            for item in node.value if node.id == "sequence" else [node]:
                tree = Tree(None, source, {"": item.start_mark.line + 1})
                tree.data = reader.value(item, tree.lines, "", 0)
                if tree.data is not None:
                    yield tree
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"this is not valid YAML: {error.problem}. {_hint(text, str(error.problem))}"
        raise Refused(Problem(message, place=f"{source}:{line}")) from None
    except YAMLError as error:
        message = f"this is not valid YAML: {str(error).splitlines()[0]}."
        raise Refused(Problem(message, place=source)) from None
    except RecursionError:
        raise Refused(Problem(f"it nests past the limit of {MAX_DEPTH}.", place=source)) from None


def _hint(text: str, problem: str) -> str:
    if "\\t" in problem:
        return "Indent with spaces."
    for pattern, cause in _USUAL_CAUSES.items():
        if found := re.search(pattern, text, re.MULTILINE):
            return f"Line {text.count(chr(10), 0, found.start()) + 1} {cause}"
    return 'Check the indentation, and put quotes around a value that holds ": ".'


class _Reader:
    def __init__(self, source: str) -> None:
        self._source = source
        self._values = 0

    def count(self, document: Node) -> None:
        self._values += _size(document, {})
        if self._values > MAX_VALUES:
            raise self._refuse(document, f"it holds more than the limit of {MAX_VALUES} values.")

    def value(self, node: Node, lines: dict[str, int], path: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise self._refuse(node, f"it nests past the limit of {MAX_DEPTH}.")
        if isinstance(node, ScalarNode):
            return _scalar(node)
        if isinstance(node, MappingNode):
            return self._mapping(node, lines, path, depth)
        return [
            self.value(item, lines, f"{path}.{i}", depth + 1) for i, item in enumerate(node.value)
        ]

    def _mapping(self, node: Node, lines: dict[str, int], path: str, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, ScalarNode):
                raise self._refuse(key, "a key must be plain text. Put quotes around the value.")
            inner = f"{path}.{key.value}" if path else key.value
            if key.value in own:
                message = f"{key.value}: it is given twice (also on line {lines[inner]})."
                raise self._refuse(key, f'{message} Keep one, or put "---" between two specs.')
            lines[inner] = key.start_mark.line + 1
            value = self.value(item, lines, inner, depth + 1)
            if str(key.tag).endswith(":merge"):
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise self._refuse(key, "only mappings can be merged with <<.")
                    merged = base | merged
            else:
                own[key.value] = value
        return merged | own

    def _refuse(self, node: Node, message: str) -> Refused:
        return Refused(Problem(message, place=f"{self._source}:{node.start_mark.line + 1}"))


def _size(node: Node, known: dict[int, int]) -> int:
    """How many values a node stands for. What an alias repeats is walked only once."""
    if isinstance(node, ScalarNode):
        return 1
    if id(node) not in known:
        items = [item for _, item in node.value] if isinstance(node, MappingNode) else node.value
        known[id(node)] = 1 + sum(_size(item, known) for item in items)
    return known[id(node)]


def _scalar(node: ScalarNode) -> Any:
    """A number stays text unless it reads back the same, so that `3.10` and `007` survive."""
    kind, text = str(node.tag).rpartition(":")[2], node.value
    if kind == "null":
        return None
    if kind == "bool":
        return text.lower() == "true"
    if kind in ("int", "float") and len(text) < 19:
        try:
            number = int(text) if kind == "int" else float(text)
        except ValueError:
            return text
        return number if str(number) == text else text
    # JSON writes a character outside the basic plane as two escapes, which YAML leaves apart.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
