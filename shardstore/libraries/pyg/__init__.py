"""PyTorch Geometric: Data, HeteroData and their Batches."""

from ...base.library import Library
from ..graphs import with_fields
from . import datasets, fields, parts, split

LIBRARY = Library(
    take_apart=parts.take_apart,
    build=parts.build,
    find_value=parts.find_value,
    named_parts=parts.KINDS,
    inner_fields=parts.KINDS,
    fields=fields.field_keys,
    keep=fields.keep_fields,
    with_fields=parts.with_attributes,
    also_read=fields.also_read,
    also_listed=lambda tops: ("batch", "ptr") if "__slices__" in tops else (),
    columns=datasets.columns,
    items=lambda light, live, names: split.items(light, live, names) or with_fields(datasets.events(light), names),
    dataset=datasets.as_dataset,
    counts=("nodes", "edges"),
    count=parts.count,
    batched=parts.KINDS,
    move=parts.move,
    side_files=dict.fromkeys(("pre_filter.pt", "pre_transform.pt"), "PyG's note of how the dataset was processed"),
)
