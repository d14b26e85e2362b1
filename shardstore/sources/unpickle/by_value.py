"""dill and cloudpickle, which put the code of classes and functions into the file.

A class becomes its name, as if pickle had saved it. Code is passed over, unless the data itself holds it.
"""

import re
from typing import Any, NamedTuple

from ...record import METHOD, Placeholder, Record
from ..failures import exactly, needs_code
from .standins import Internal, Load, Maker, under

_RANGE = re.compile(r"range\((-?\d{1,99}), (-?\d{1,99})(?:, (-?\d{1,99}))?\)").fullmatch


class _Code(NamedTuple):
    """The content of a stand-in for code."""

    function_name: Any


def is_code(value: Any) -> bool:
    """Whether a value stands for a class, a function or a part of one. Changes to those hold no data."""
    return type(value) is Placeholder or (type(value) is Internal and type(value.content) is _Code)


def _code(name: str) -> Maker:
    return lambda load, *args: Internal(name, _Code(args[2] if name.endswith("_create_function") else None))


def _method(load: Load, function: Any, owner: Any, *rest: Any) -> Any:
    """A class method is one more name. Its code came with it, though its class is importable."""
    if type(owner) is Placeholder and type(function) is Internal and type(function.content) is _Code:
        return load.named(f"{owner.stored_name}.{exactly(function.content.function_name, str)}")
    if type(owner) is Record and type(function) is Internal and type(function.content) is _Code:
        return load.record(METHOD, "call", (owner, exactly(function.content.function_name, str)))
    return Internal(METHOD, _Code(None))


def _spelt_out(load: Load, text: Any) -> Any:
    """dill saves a few values as Python source."""
    if exactly(text, str) == "Ellipsis":
        return ...
    if match := _RANGE(text):
        return range(*(int(number) for number in match.groups() if number))
    return Internal("dill._dill._eval_repr", _Code(None))


def _class(load: Load, metaclass: Any, name: Any, bases: Any, namespace: Any, *rest: Any) -> Placeholder:
    module = exactly(namespace, dict).get("__module__", "__main__")
    return load.named(f"{exactly(module, str)}.{exactly(name, str)}")


def _enum(load: Load, bases: Any, name: Any, qualified_name: Any, members: Any, module: Any, *rest: Any) -> Any:
    return load.named(f"{exactly(module, str)}.{exactly(qualified_name, str)}")


def _namedtuple(load: Load, name: Any, fields: Any, module: Any, defaults: Any = None) -> Placeholder:
    return load.named(f"{exactly(module, str)}.{exactly(name, str)}")


def _change(name: str) -> Maker:
    def change(load: Load, target: Any, *args: Any) -> Any:
        if not is_code(target):
            raise needs_code(name)
        return target

    return change


def _function_state(load: Load, function: Any, state: Any) -> Any:
    if type(function) is not Internal or not is_code(function):
        raise needs_code("cloudpickle._function_setstate")
    function.content = _Code(exactly(exactly(state, tuple)[1], dict).get("__name__"))
    return function


def _builtin_type(load: Load, name: Any) -> Placeholder:
    """Both libraries look the basic types up by name."""
    name = {"PartialType": "functools.partial", "SliceType": "builtins.slice"}.get(exactly(name, str), name)
    return load.named(name if "." in name else f"builtins.{name}")


_CLOUDPICKLE_CODE = (
    "_make_function _make_skel_func _make_cell _make_empty_cell subimport _get_dataclass_field_type_sentinel "
    "_decompose_typevar _make_typevar"
)
_DILL_CODE = "_create_function _create_code _create_cell _import_module _get_attr _getattr"
_BUILTIN_CODE = "CodeType MappingProxyType mappingproxy property classmethod staticmethod"

MAKERS: dict[str, Maker] = {
    **under(
        "cloudpickle.cloudpickle cloudpickle.cloudpickle_fast",
        {
            **{name: _code(f"cloudpickle.{name}") for name in _CLOUDPICKLE_CODE.split()},
            "_class_setstate": _change("cloudpickle._class_setstate"),
            "_function_setstate": _function_state,
            "_builtin_type": _builtin_type,
            "_make_skeleton_class": _class,
            "_make_skeleton_enum": _enum,
        },
    ),
    **under(
        "dill._dill dill.dill",
        {
            **{name: _code(f"dill._dill.{name}") for name in _DILL_CODE.split()},
            "_create_namedtuple": _namedtuple,
            "_create_type": _class,
            "_eval_repr": _spelt_out,
            "_load_type": _builtin_type,
            "_setattr": _change("dill._dill._setattr"),
        },
    ),
    **{f"builtins.{name}": _code(f"builtins.{name}") for name in _BUILTIN_CODE.split()},
    **{
        name: _code(name)
        for name in ("types.MappingProxyType", "_collections._tuplegetter", "collections._tuplegetter")
    },
    "builtins.MethodType": _method,
    "builtins.setattr": _change("builtins.setattr"),
}
