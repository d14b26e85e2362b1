"""SciPy's sparse matrices and arrays."""

from ...base.library import Library
from . import parts

LIBRARY = Library(take_apart=parts.take_apart, build=parts.build, columns=parts.columns)
