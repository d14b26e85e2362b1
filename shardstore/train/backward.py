"""One loss's gradient, and the leaves that it was computed from."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ..stream.autograd import walk_graph

Slopes = Sequence[torch.Tensor | None]


class Backward:
    """Differentiates losses into `parameters` alone, and leaves `.grad` as it is. One serves one evaluation.

    A batch's own tensors may require a gradient too, and nobody needs that one.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], differentiate: bool) -> None:
        self._parameters, self._differentiate = parameters, differentiate
        self._known = set(map(id, parameters))
        self._hooked = any(parameter._post_accumulate_grad_hooks for parameter in parameters)
        self._first_node = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]

    def __call__(self, loss: Any, source: str, seed: float | None = None) -> tuple[Slopes, list[torch.Tensor]]:
        """Return the gradient of `seed * loss`, and the loss's other leaves."""
        if not isinstance(loss, torch.Tensor):
            if loss and self._differentiate:  # sum() of no tensors gives a plain 0
                raise TypeError(f"{source} must return a tensor: a plain number has no gradient. Leave out .item().")
            return (), []
        if not loss.requires_grad:
            return (), []
        leaves, inner = walk_graph([loss.grad_fn]) if loss.grad_fn else ([loss], [])
        earlier = [node for node in inner if node._sequence_nr() < self._first_node]
        for node in earlier:
            _refuse_outdated(node, source)
        slopes: Slopes = ()
        if self._differentiate:
            start = None if seed is None else torch.full_like(loss, seed)
            custom = [node for node in inner if isinstance(node, BackwardCFunction)]
            keep = bool(earlier)  # the next batch goes through those nodes too
            if custom or self._hooked:
                slopes = self._through_grad(partial(loss.backward, start, keep), custom, leaves)
            elif self._parameters:
                slopes = torch.autograd.grad(loss, self._parameters, start, keep, allow_unused=True)
        return slopes, list({id(leaf): leaf for leaf in leaves if id(leaf) not in self._known}.values())

    def _through_grad(self, backward: Callable[[], Any], custom: list[Any], leaves: list[torch.Tensor]) -> Slopes:
        """autograd.grad skips post-accumulate hooks, and Functions that call backward(), such as checkpoints."""
        _watch_checkpoints(custom, leaves)
        before = [(leaf, leaf.grad) for leaf in (*self._parameters, *leaves)]
        try:
            for leaf, _ in before:
                leaf.grad = None
            backward()
            return [parameter.grad for parameter in self._parameters]
        finally:
            for leaf, grad in before:
                leaf.grad = grad


def _watch_checkpoints(nodes: list[Any], leaves: list[torch.Tensor]) -> None:
    """A reentrant checkpoint has no graph until backward runs it again. Have its leaves added to `leaves` then."""

    def watched(function: Callable[..., Any], *inputs: Any) -> Any:
        result = function(*inputs)
        outputs = result if isinstance(result, tuple | list) else [result]
        found, inner = walk_graph([output.grad_fn for output in outputs if getattr(output, "grad_fn", None)])
        leaves.extend(found)
        _watch_checkpoints(inner, leaves)
        return result

    for node in nodes:
        if hasattr(node, "run_function"):
            node.run_function = partial(watched, node.run_function)


def _refuse_outdated(node: Any, source: str) -> None:
    """A tensor that was computed before an evaluation is good for as long as its leaves stay as they were."""
    versions = [leaf._version for leaf in walk_graph([node])[0]]
    if node.metadata.setdefault("shardstore.versions", versions) != versions:
        raise ValueError(
            f"{source} uses a tensor that was computed earlier (by {node.name()}) from parameters that have changed "
            f"since. Compute it inside {source}, or detach() it if it is meant to be a constant."
        )
