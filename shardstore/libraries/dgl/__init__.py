"""DGL graphs: homogeneous, heterogeneous, batched, and blocks."""

from ...base.library import Library
from . import parts, split

LIBRARY = Library(
    take_apart=parts.take_apart,
    build=parts.build,
    trusted=lambda name: parts.import_dgl() and None,  # a plain import of DGL may fail
    named_parts={"dgl.graph"},
    inner_fields={"dgl.graph"},
    fields=split.field_keys,
    keep=split.keep_fields,
    also_read=split.also_read,
    items=split.items,
    counts=("nodes", "edges"),
    count=parts.count,
    batched={"dgl.graph"},
)
