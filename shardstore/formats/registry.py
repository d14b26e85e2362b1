"""The shard formats and their codecs, by name."""

from importlib import import_module

from .base import Codec, Format

FORMATS = {"zarr": "zarr", "webdataset": "tar"}


def find_format(name: str) -> Format:
    """Return a format's module. It is imported only now, as `shardstore info` needs no codec."""
    if name not in FORMATS:
        raise ValueError(f"format must be one of {list(FORMATS)}, not {name!r}")
    return import_module(f"{__package__}.{FORMATS[name]}")


def parse_codec(text: str | None, format: str) -> Codec:
    """Return the codec for a name with an optional level.

    >>> parse_codec("zstd:7", "zarr"), parse_codec(None, "webdataset")
    (Codec(name='zstd', level=7), Codec(name='gzip', level=1))
    """
    codecs = find_format(format).CODECS
    if text is not None and not isinstance(text, str):
        raise TypeError(f'codec must be a name such as "zstd" or "zstd:5", not {text!r}')
    name, colon, level = (next(iter(codecs)) if text is None else text).partition(":")
    if name not in codecs:
        raise ValueError(f"the {format} format has the codecs {list(codecs)}, not {text!r}")
    default, levels = codecs[name]
    if colon and not (level.isdecimal() and int(level) in levels):
        raise ValueError(f"the level of {name} must be from {levels[0]} to {levels[-1]}, not {level!r}")
    return Codec(name, int(level) if colon else default)
