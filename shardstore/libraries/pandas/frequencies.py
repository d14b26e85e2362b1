"""The frequencies of date indexes and of periods, as each release has pickled them."""

from typing import Any

from ...base.values import Foreign
from ...record import Record
from ...sources.failures import exactly, needs_code
from . import forms

_CODES = {
    **{"Nano": "ns", "Micro": "us", "Milli": "ms", "Second": "s", "Minute": "min", "Hour": "h", "Day": "D"},
    **{"BusinessDay": "B", "Week": "W", "MonthEnd": "M", "QuarterEnd": "Q", "YearEnd": "Y"},
}
_MONTHS = ["", "JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]
_ANCHORS = {
    "W": ("weekday", ["MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN"]),
    "Q": ("startingMonth", _MONTHS),
    "Y": ("month", _MONTHS),
}
_DERIVED = {"kwds", "calendar", "next_bday", "daytime"}


def offset(value: Any) -> Foreign | None:
    """Before 1.1 an offset's settings were its attributes, as a DateOffset's still are."""
    if value is None:
        return None
    origin, state = exactly(value, Record).__origin__, vars(value)
    module, _, name = origin.name.rpartition(".")
    keywords = {key: one for key, one in state.items() if key[:1] != "_" and key not in _DERIVED}
    keywords |= exactly(state.get("kwds", {}), dict)
    if "Business" in name and "_offset" in state:
        keywords["offset"] = state["_offset"]
    is_plain = origin.state is None and Record not in map(type, (*origin.args, *keywords.values()))
    if module.partition(".")[0] != "pandas" or not is_plain:
        raise needs_code(origin.name)
    return forms.offset_form(name, origin.args, keywords)


def period_name(value: Any) -> str:
    """Return the frequency of periods, which is given as an offset or as text such as "period[Q-MAR]"."""
    if type(value) is str:
        return value[:64].removeprefix("period[").removesuffix("]")
    form = exactly(offset(value), Foreign)
    arguments, keywords = form.parts["arguments"], form.parts.get("keywords", {})
    if (code := _CODES.get(form.meta["name"])) is None:
        raise needs_code(value.__origin__.name)
    if code in _ANCHORS:
        key, names = _ANCHORS[code]
        code += "-" + names[exactly(arguments[2] if arguments else keywords[key], int)]
    count = exactly(arguments[0] if arguments else keywords["n"], int)
    return code if count == 1 else f"{count}{code}"
