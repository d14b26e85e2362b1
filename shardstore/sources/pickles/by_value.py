"""dill and cloudpickle, which put the code of classes and functions into the file.

A class becomes its name, as if pickle had saved it. Code is passed over, unless the data itself holds it.
"""

from typing import TYPE_CHECKING, Any

from ...record import Placeholder
from ..failures import exactly, needs_code
from .standins import Internal, Maker, under

if TYPE_CHECKING:
    from .builder import Builder

_CODE = object()


def is_code(value: Any) -> bool:
    """Whether a value stands for a class, a function or a part of one. Changes to those hold no data."""
    return type(value) is Placeholder or (type(value) is Internal and value.content is _CODE)


def _code(name: str) -> Maker:
    return lambda load, *args: Internal(name, _CODE)


def _class(load: "Builder", metaclass: Any, name: Any, bases: Any, namespace: Any, *rest: Any) -> Placeholder:
    module = exactly(namespace, dict).get("__module__", "__main__")
    return load.named(f"{exactly(module, str)}.{exactly(name, str)}")


def _enum(load: "Builder", bases: Any, name: Any, qualified_name: Any, members: Any, module: Any, *rest: Any) -> Any:
    return load.named(f"{exactly(module, str)}.{exactly(qualified_name, str)}")


def _namedtuple(load: "Builder", name: Any, fields: Any, module: Any, defaults: Any = None) -> Placeholder:
    return load.named(f"{exactly(module, str)}.{exactly(name, str)}")


def _change(name: str) -> Maker:
    def change(load: "Builder", target: Any, *args: Any) -> Any:
        if not is_code(target):
            raise needs_code(name)
        return target

    return change


def _builtin_type(load: "Builder", name: Any) -> Placeholder:
    """Both libraries look the basic types up by name."""
    name = {"PartialType": "functools.partial", "SliceType": "builtins.slice"}.get(exactly(name, str), name)
    return load.named(name if "." in name else f"builtins.{name}")


_CLOUDPICKLE_CODE = (
    "_make_function _make_skel_func _make_cell _make_empty_cell subimport _get_dataclass_field_type_sentinel "
    "_decompose_typevar _make_typevar"
)
_DILL_CODE = "_create_function _create_code _create_cell _import_module _eval_repr _get_attr"
_BUILTIN_CODE = "CodeType MethodType MappingProxyType mappingproxy property classmethod staticmethod"

MAKERS: dict[str, Maker] = {
    **under(
        "cloudpickle.cloudpickle cloudpickle.cloudpickle_fast",
        {
            **{name: _code(f"cloudpickle.{name}") for name in _CLOUDPICKLE_CODE.split()},
            **{name: _change(f"cloudpickle.{name}") for name in ("_class_setstate", "_function_setstate")},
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
            "_load_type": _builtin_type,
        },
    ),
    **{f"builtins.{name}": _code(f"builtins.{name}") for name in _BUILTIN_CODE.split()},
    "types.MappingProxyType": _code("types.MappingProxyType"),
    "builtins.setattr": _change("builtins.setattr"),
}
