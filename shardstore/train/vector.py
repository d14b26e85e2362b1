"""A model's parameters as one float64 vector."""

from collections.abc import Sequence

import torch


class Vector:
    """Zeros at first. `parts` are views of `flat` in the parameters' shapes."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.parameters = parameters
        self.untouched = set(range(len(parameters)))  # by `add`
        # Complex parameters come first, as a complex view must start at an even place.
        order = sorted(range(len(parameters)), key=lambda number: not parameters[number].is_complex())
        sizes = [parameters[number].numel() * (1 + parameters[number].is_complex()) for number in order]
        device = parameters[0].device if parameters and parameters[0].is_cuda else "cpu"
        self.flat = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
        pieces = dict(zip(order, self.flat.split(sizes)))
        self.parts = [
            torch.view_as_complex(pieces[n].view(*p.shape, 2)) if p.is_complex() else pieces[n].view(p.shape)
            for n, p in enumerate(parameters)
        ]

    @torch.no_grad()
    def add(self, values: Sequence[torch.Tensor | None], weight: float = 1.0) -> None:
        if values:
            self.untouched = {number for number in self.untouched if values[number] is None}
        parts, addends = [], []
        for part, value in zip(self.parts, values):
            if value is not None:
                moved = value if value.device == part.device else value.to(part.device)  # first: MPS has no float64
                parts.append(part)
                addends.append(moved.to(part.dtype) if moved.is_sparse else moved)
        if parts:
            torch._foreach_add_(parts, addends, alpha=weight)  # one call, as in torch's own optimizers

    def is_finite(self) -> bool:
        """Return whether all values are, in their parameters' dtypes."""
        return all(part.to(p.dtype).isfinite().all() for p, part in zip(self.parameters, self.parts))

    def store_as_gradients(self, skipped: set[int], *, contiguous: bool) -> None:
        """Set `.grad` of all parameters but those with the `skipped` ids."""
        layout = torch.contiguous_format if contiguous else torch.preserve_format
        for parameter, part in zip(self.parameters, self.parts):
            if id(parameter) not in skipped:
                parameter.grad = torch.empty_like(parameter, memory_format=layout).copy_(part.to(parameter.dtype))

    @torch.no_grad()
    def store_as_values(self) -> None:
        for parameter, part in zip(self.parameters, self.parts):
            parameter.copy_(part.to(parameter.dtype))
