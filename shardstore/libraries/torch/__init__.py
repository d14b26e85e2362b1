"""torch as a kind of data: its tensors, and its dataset objects."""

from ...base.library import Library
from . import datasets, parts

LIBRARY = Library(
    take_apart=parts.take_apart,
    build=parts.build,
    find_value=parts.find_value,
    trusted=parts.trusted,
    unstorable={
        "torch._utils._rebuild_wrapper_subclass": "makes it a plain tensor, as EdgeIndex.as_tensor() does",
        "torch.QUInt": "calls dequantize()",
        **dict.fromkeys(("torch._utils._rebuild_meta_tensor", "a torch storage"), "leaves it out"),
    },
    columns=parts.columns,
    batched={"torch.subclass"},
    dataset=datasets.as_dataset,
    move=parts.move,
)
