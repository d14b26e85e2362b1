"""Leaves that a loss uses and its model does not hold, such as the unknown of an inverse problem.

Those of the stepping optimizer are known, and in one order on every rank. Others are found in the losses' graphs.
A batch's own tensors, and those that `loss_fn` makes, are leaves too, but each of them serves one call of `loss_fn`.
"""

import zlib
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..distributed.group import Group
from .optimizer_step import left_out
from .row_count import Contents

PENALTY = -1  # in place of a step
_WAY_OUT = (
    "Make them Parameters of the model (torch.nn.ModuleList joins modules), or detach() those that are not to be "
    "trained. If the loss needs derivatives by one, use tensor.detach().requires_grad_() inside the loss."
)


class _Use(NamedTuple):
    step: int
    shapes: tuple[torch.Size, ...]  # of all such leaves of the step
    lasting: bool  # whether the leaf is known to serve more than one call


class ExtraLeaves:
    """`trained` lists those that get a gradient, the same on every rank."""

    def __init__(self, ranks: Group) -> None:
        self.trained: list[torch.Tensor] = []
        self._ranks = ranks
        self._uses: Any = WeakIdKeyDictionary()
        self._passing: set[Any] = set()  # the uses whose leaves did not come again: the caller merely keeps them
        self._kind: Any = ()  # the class of those that this evaluation may take in

    def begin(self, optimized: list[torch.Tensor] | None, differentiate: bool) -> None:
        """Begin an evaluation. In a step, a plain tensor that is not `optimized` is data, as collocation points are."""
        self.trained = list({id(leaf): leaf for leaf in (*(optimized or ()), *self.trained)}.values())
        self._uses.clear()
        if differentiate and optimized is None:
            self._kind = torch.Tensor
        else:
            self._kind = torch.nn.Parameter if differentiate and self._ranks.rank.world == 1 else ()

    def note(self, leaves: list[torch.Tensor], step: int, batch: Any) -> None:
        """Take the leaves of one step's loss that are not trained."""
        shapes = tuple(leaf.shape for leaf in leaves)
        for leaf in leaves:
            use = self._uses.get(leaf)
            lasting = isinstance(leaf, torch.nn.Parameter)
            if use is not None and not lasting:  # a transform may give one step the same batch each time
                lasting = use.lasting or use.step != step or not any(leaf is own for own in Contents(batch).arrays)
            self._uses[leaf] = _Use(step, shapes, lasting)

    def unsettled(self) -> bool:
        """Return whether a leaf that may need a gradient has outlived its batch."""
        return any(use.lasting or use not in self._passing for _, use in self._wanted())

    def settle(self) -> None:
        """Train those that are known to last. The next pass over the data shows whether the others come again."""
        lasting = [leaf for leaf, use in self._wanted() if use.lasting]
        if self._ranks.rank.world > 1 and any(self._ranks.exchange(bool(lasting))):
            raise ValueError(
                "the loss uses tensors that require a gradient and belong neither to the model nor to an optimizer "
                f"whose step calls the closure, so the ranks cannot tell which of them are the same. {_WAY_OUT}"
            )
        self._passing |= {use for _, use in self._wanted() if not use.lasting}
        self._passing -= {self._uses.pop(leaf)._replace(lasting=False) for leaf in lasting}
        self.trained += lasting

    def checksums(self) -> set[int]:
        """Return those of the Parameters that were met and are not trained, where there are ranks to compare."""
        met = [leaf for leaf in self._uses if isinstance(leaf, torch.nn.Parameter) and self._ranks.rank.world > 1]
        return {zlib.crc32(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data) for leaf in met}

    def end(self, checksums: list[set[int]], unused: list[torch.Tensor], differentiate: bool) -> None:
        """Finish an evaluation, given every rank's checksums, and let go of what the loss no longer uses."""
        if set().union(*checksums) not in checksums:
            raise ValueError(
                f"the loss uses Parameters that are not the model's, and their values differ between ranks. {_WAY_OUT}"
            )
        gone = set(map(id, unused))
        self.trained = [leaf for leaf in self.trained if id(leaf) not in gone]
        if differentiate:
            left_out.update(dict.fromkeys(self._uses, True))

    def _wanted(self) -> list[tuple[torch.Tensor, _Use]]:
        return [(leaf, use) for leaf, use in self._uses.items() if isinstance(leaf, self._kind)]
