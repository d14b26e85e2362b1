"""torch as a kind of data: its tensors, and its dataset objects."""

from ...base.library import Library
from . import datasets, parts

LIBRARY = Library(
    take_apart=parts.take_apart,
    build=parts.build,
    find_value=parts.find_value,
    trusted=parts.trusted,
    dataset=datasets.as_dataset,
    move=parts.move,
)
