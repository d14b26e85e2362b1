"""What `Store.with_fields` takes, and what it refuses."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..base.selection import Numbers
from ..base.sizes import MIB
from ..columns.assemble import Assembler, Unfit
from ..columns.graft import Graft, holders
from ..errors import SourceError, amended, printable
from ..tree.fields import below
from ..tree.objects import Classes
from .in_memory import InMemory
from .joined import Joined
from .lineage import check_lineage, grown_since
from .measure import first_structure
from .stored import concatenated
from .view import View
from .writer import own_advice

_LOAD_BYTES = 64 * MIB
_MANY_TIMES = 3


def with_fields(base: View, fields: View | Mapping[str, Any]) -> View:
    """Return a view whose samples have these fields too."""
    if isinstance(fields, View):
        check_lineage(base, fields)
        _check_length(base, fields.catalog.name, len(fields))
    else:
        fields = {name: _column(base, name, values) for name, values in fields.items()}
    if not len(base) or not len(fields):
        return base
    added = fields if isinstance(fields, View) else _in_memory(fields)
    names, chosen = _names(base, added)
    given, base = base, _each_once(base)
    try:
        place = holders(first_structure(base, None), 0, names)[0]
    except Unfit as error:
        raise ValueError(printable(f"fields cannot be added to {base.catalog.name}: {error}.")) from None
    catalog = Joined(base, added, Graft(names, place, Assembler(None, Classes(), base.catalog.name)))
    catalog.layout_at(base.selection.numbers(0, 1).item())  # what does not fit the first sample is refused now
    _warn_of_rereading(catalog)
    assembler = Assembler(chosen, given.assembler.classes | added.assembler.classes, catalog.name)
    view = View(catalog, base.selection, assembler, base.origin)
    bounds = pairwise(accumulate(map(len, base.parts), initial=0))
    return replace(view, parts=tuple(view.subset(range(*own)) for own in bounds))


def _check_length(base: View, name: str, count: int) -> None:
    if count != len(base):
        advice = grown_since(base, lambda version: version.samples == count) or "There must be a value for each sample."
        raise ValueError(printable(f"{name} has {count:,} values, and {base.catalog.name} {len(base):,}. {advice}"))


def _column(base: View, name: Any, values: Any) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"a field's name must be text, not {name!r}")
    shape = (len(values),) if type(values) in (list, tuple, range) else getattr(values, "shape", ())
    if not shape:  # add_rows would give it to every sample
        raise TypeError(
            f"{name!r} must be an array or a list with a value for each sample, not a {type(values).__name__}"
        )
    _check_length(base, repr(name), shape[0])
    return np.asarray(values) if isinstance(values, np.memmap) else list(values) if type(values) is tuple else values


def _in_memory(columns: Mapping[str, Any]) -> View:
    try:
        return View.of(InMemory(columns))
    except SourceError as error:
        with own_advice("it"):
            raise amended(error, place="with_fields") from error.__cause__


def _names(base: View, added: View) -> tuple[tuple[str, ...], list[str] | None]:
    """Return the top-level fields to add, and the `fields=` that keeps what each side was opened with."""
    schema, ours, theirs = base.catalog.schema, base.assembler.fields, added.assembler.fields
    keys = added.catalog.schema.keys
    names = tuple(key for key in keys or () if theirs is None or key in theirs or below(key, theirs))
    has_paths = not set(theirs or ()) <= set(names)
    if keys is None or (has_paths and ours is None and schema.keys is None):
        raise ValueError("with_fields needs samples with fixed keys, and these have thousands. Put them in one field.")
    for name in set(names).difference(schema.keys or ()):
        if "." in name and any(f"{path}.".startswith(f"{name}.") for path in schema.fields()):
            raise ValueError(
                f"{name!r} is inside another field, and with_fields replaces only top-level ones. Replace all of "
                f"{name.partition('.')[0]!r}, or choose another name."
            )
    if ours is None and not has_paths:
        return names, None
    kept = [one for one in ours or schema.keys or () if not any(below(name, [one]) for name in names)]
    inner = [one for name in names for one in ([name] if theirs is None or name in theirs else _paths(name, theirs))]
    return names, list(dict.fromkeys([*(one for one in kept if one not in names or one in inner), *inner]))


def _paths(name: str, fields: Any) -> list[str]:
    return [f"{name}.{rest}" for rest in below(name, fields)]


def _each_once(view: View) -> View:
    """A sample that comes again may get other fields then, so it is taken from another copy of the catalog."""
    if not view.sorted().selection.repeats:
        return view
    order, numbers = view.selection.sorting(), view.sorted().selection.numbers()
    copies = np.empty(len(view), np.int64)
    copies[order] = np.arange(len(view)) - numbers.searchsorted(numbers)
    catalog = concatenated([view.catalog] * (copies.max() + 1))
    selection = Numbers(view.selection.numbers() + copies * len(view.catalog))
    return View(catalog, selection, view.assembler, Numbers(view.indices(np.arange(len(view)))))


def _warn_of_rereading(catalog: Joined) -> None:
    width = max(1, sum(entry.bytes for entry in catalog.entries) // len(catalog))
    if catalog.added.catalog.stores and (times := catalog.added.rereading(max(1, _LOAD_BYTES // width))) > _MANY_TIMES:
        warnings.warn(
            f"the new fields are stored in another order than the samples, so each pass reads their blocks about "
            f"{times:,.0f} times. Sort a subset's indices before map, or copy the result with shardstore.convert().",
            stacklevel=4,
        )
