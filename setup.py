"""Builds the kernels against the static library in Blosc's wheel. Where that fails, reading stays in Python."""

import sys
from importlib.metadata import files

from setuptools import Extension, setup

blosc = {file.name: file.locate().resolve() for file in files("blosc") or () if file.name in ("blosc.h", "libblosc.a")}
kernels = Extension(
    "shardstore.base._kernels",
    ["shardstore/base/_kernels.c"],
    include_dirs=[str(path.parent) for name, path in blosc.items() if name == "blosc.h"],
    extra_objects=[str(path) for name, path in blosc.items() if name == "libblosc.a"],
    # numcodecs exports another copy of Blosc, and Python has its own zlib.
    extra_link_args=["-Wl,-exported_symbol,_PyInit__kernels" if sys.platform == "darwin" else "-Wl,--exclude-libs,ALL"],
    libraries=["pthread"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
