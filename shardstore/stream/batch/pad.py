"""The collate for sequences of different lengths."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...base.sizes import whole_number
from .padding import Padding
from .samples import SampleStacker


class Pad:
    """A `collate` that pads ragged arrays and lists of numbers at their ends, and gives one tensor for each.

    With it, `batch_limit` counts the padded size.

    Args:
        values: One fill, or a fill by a field's dotted path, with 0 for the others.
        multiple: The batch's longest is rounded up to a multiple of this.
        masks: Adds a boolean tensor under each key, which is true where the field that it names is real.
        bucket: With `shuffle=True`, batches have samples of like length in this field, and come in random order.
    """

    def __init__(
        self,
        *,
        values: float | Mapping[str, float] = 0,
        multiple: int = 1,
        masks: Mapping[str, str] | None = None,
        bucket: str | None = None,
    ) -> None:
        fill, fills = (
            (0, {str(path): one for path, one in values.items()}) if isinstance(values, Mapping) else (values, {})
        )
        if wrong := [one for one in (fill, *fills.values()) if not hasattr(one, "__float__")]:
            raise TypeError(f'values must be a number, or a mapping such as {{"labels": -100}}, not {wrong[0]!r}')
        if not isinstance(masks, Mapping | None):
            raise TypeError(f'masks must map new keys to fields, as in {{"mask": "tokens"}}, not {masks!r}')
        named = {key: str(path) for key, path in (masks or {}).items()}
        self._padding = Padding(
            fill, fills, whole_number(multiple, "multiple", 1), named, None if bucket is None else str(bucket)
        )

    def __repr__(self) -> str:
        fill, fills, multiple, masks, bucket = self._padding
        return f"Pad(values={fills or fill!r}, multiple={multiple}, masks={masks or None!r}, bucket={bucket!r})"

    def __call__(self, samples: Sequence[Any]) -> Any:
        """Return the batch of some samples. A ShardDataset does not call this, but pads straight from its columns."""
        return SampleStacker(self._padding)(samples)


def padding_of(collate: Any) -> Padding | None:
    """Return what a collate asks for, if it is a Pad whose work can be done on columns."""
    return collate._padding if isinstance(collate, Pad) and type(collate).__call__ is Pad.__call__ else None
