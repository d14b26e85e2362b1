"""Which engine reads. Each compiled kernel has a plain twin that gives the same result."""

import os
from importlib.util import find_spec

_asked = os.environ.get("SHARDSTORE_ENGINE", "")
if _asked not in ("", "native", "python"):
    raise ValueError(f'the variable SHARDSTORE_ENGINE must be "native" or "python", not {_asked!r}')

native = _asked != "python" and find_spec(f"{__package__}._kernels") is not None
if native:
    from . import _kernels as kernels
elif _asked == "native":
    raise ImportError(
        "SHARDSTORE_ENGINE=native, but shardstore was installed without its compiled module. Install it again where "
        "there is a C compiler, with the headers of Python and zlib."
    )

__all__ = ["kernels", "name", "native"]


def name() -> str:
    return "native" if native else "python"
