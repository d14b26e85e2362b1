"""pandas: frames, series, indexes, their arrays and their scalars."""

from ...base.library import Library
from . import parts, split

LIBRARY = Library(
    take_apart=parts.take_apart,
    build=parts.build,
    unstorable=dict.fromkeys(("pyarrow.lib.", "pandas.arrays.", "pandas.core.arrays."), "casts the column with astype")
    | {"pandas.DateOffset": "sets the index's freq to None"},
    named_parts={"pandas.frame"},
    fields=split.field_keys,
    keep=split.keep_fields,
    # Labels that cannot name parts are a part themselves, and only its values tell which column is which.
    fields_in_values=lambda kind, names: "__columns__" in names,
    also_read=lambda paths, fields: paths if any(path[:1] == ("__columns__",) for path in paths) else (),
    columns=split.columns,
    check_rows=split.check_rows,
    in_columns={"pandas.timestamp"},
    build_column=parts.build_column,
)
