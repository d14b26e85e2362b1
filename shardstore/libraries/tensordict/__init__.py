"""tensordict: a TensorDict becomes a dict of its entries."""

from ...base.library import Library
from .parts import take_apart

LIBRARY = Library(take_apart=take_apart)
