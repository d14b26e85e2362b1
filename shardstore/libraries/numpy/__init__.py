"""numpy: the arrays that are more than typed bytes, and dtypes as values."""

from ...base.library import Library
from . import parts

LIBRARY = Library(
    take_apart=parts.take_apart,
    build=parts.build,
    fields=parts.field_keys,
    keep=parts.keep_fields,
    fields_in_values=lambda kind, names: kind == "numpy.subclass",
    also_read=parts.also_read,
    columns=parts.columns,
)
