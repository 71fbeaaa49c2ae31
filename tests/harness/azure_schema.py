"""A strict check of JSON against the models that Microsoft generates for its SDK.

They come from its published API definitions, which no package carries. The SDK itself lets anything
through, so this reads the models' names, types, required and read-only fields, and enumerations.
"""

import sys
import typing
from datetime import datetime
from enum import Enum
from functools import cache


def check(value, kind, sent=False, path="body"):
    """With `sent` it is a request, which may have no read-only field."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union:
        choices = [each for each in arguments if each is not type(None)]
        # The SDK takes any text beside an enumeration, for values that are added later.
        check(value, choices[-1], sent, path)
    elif origin is list:
        assert isinstance(value, list), f"{path} is no list"
        for index, each in enumerate(value):
            check(each, arguments[0], sent, f"{path}[{index}]")
    elif origin is dict:
        assert isinstance(value, dict), f"{path} is no object"
        for key, each in value.items():
            check(each, arguments[1], sent, f"{path}.{key}")
    elif kind.__name__ == "VirtualMachineSizeTypes":  # Microsoft has stopped adding to it.
        check(value, str, sent, path)
    elif issubclass(kind, Enum):
        assert value in [each.value for each in kind], f"{path} is no {kind.__name__}"
    elif kind is datetime:
        datetime.fromisoformat(value)
    elif kind in (str, bool, int, float):
        allowed = (int, float) if kind is float else (kind,)
        assert type(value) in allowed, f"{path} is no {kind.__name__}"
    else:
        _check_model(value, kind, sent, path)
    return value


def _check_model(value, model, sent, path):
    fields = _fields(model)
    assert isinstance(value, dict), f"{path} is no object"
    assert value.keys() <= fields.keys(), f"{path} has unknown {value.keys() - fields.keys()}"
    for name, (kind, writable) in fields.items():
        if name in value:
            assert writable or not sent, f"{path}.{name} is read-only"
            check(value[name], kind, sent, f"{path}.{name}")
        else:
            optional = type(None) in typing.get_args(kind) or (sent and not writable)
            assert optional, f"{path} lacks {name}"


@cache
def _fields(model):
    model.__new__(model)  # The SDK collects a model's fields when the first one is made.
    hints = typing.get_type_hints(model, vars(sys.modules[model.__module__]) | _names(model))
    return {
        field._rest_name: (hints[name], "create" in (field._visibility or ["create"]))
        for name, field in model._attr_to_rest_field.items()
    }


def _names(model):
    return {"_models": sys.modules[model.__module__.rpartition(".")[0]]}
