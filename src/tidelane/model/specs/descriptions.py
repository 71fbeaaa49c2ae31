"""The docstrings of spec fields. Pydantic would read them at every start, for 70 ms."""

import ast
import inspect
from itertools import pairwise

from tidelane.model.specs.fields import Section


def descriptions_of(section: type) -> dict[str, str]:
    found = {}
    for each in reversed(section.__mro__):
        if issubclass(each, Section):
            [definition] = ast.parse(inspect.getsource(each)).body
            for pair in pairwise(ast.iter_child_nodes(definition)):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[each.model_fields[name].alias or name] = inspect.cleandoc(text)
    return found
