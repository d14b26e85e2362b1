"""The commands and their flags."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .. import __version__
from ..base.sizes import parse_size
from ..errors import printable
from ..files import shown

_JSON = re.compile(r"""(--[\w-]+=)?\s*'?\{\s*["']?\w+["']?\s*:""")  # also where a shell has taken its quotes
_TOO_MANY_PATHS = {
    "convert": "Put all the paths together, before the flags.",
    "peek": "Give one file, or a folder, or a glob in quotes.",
    "verify": "Sources go after --against.",
}


class _Parser(argparse.ArgumentParser):
    """Answers a mistake with the way out, rather than with every flag."""

    _given: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._given = sys.argv[1:] if args is None else args
        return super().parse_known_args(args, namespace)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, left = self.parse_known_args(args, namespace)
        command = f"{self.prog} {options.command}"
        if flag := next((word for word in left if word.startswith("-")), None):  # any word after it may be a secret
            self._refuse(command, f"unrecognized arguments: {flag.partition('=')[0]}")
        if left:
            words = " ".join(left[:3]) + f" and {len(left) - 3:,} more" * (len(left) > 3)
            self._refuse(command, f"unrecognized arguments: {words}", _TOO_MANY_PATHS.get(options.command))
        return options

    def error(self, message: str) -> NoReturn:
        if not self._given:
            self.exit(2, self.format_help())
        if message.startswith("argument COMMAND") and self._given[0].startswith("-"):  # it took a value for the command
            self._refuse(self.prog, f"{self._given[0].partition('=')[0]} is not a command", "Put the command first.")
        if "required" in message and (greedy := {"--fields", "--chunks", "--against"} & set(self._given)):
            self._refuse(self.prog, message, f"Put the paths first: {min(greedy)} takes all the words that follow it.")
        self._refuse(self.prog, message)

    def _refuse(self, command: str, message: str, advice: str | None = None) -> NoReturn:
        # argparse repeats the words that it refuses, with or without quotes.
        words = {*self._given, *(word.partition("=")[2] for word in self._given)}
        for word in sorted(words, key=len, reverse=True):
            safe = "{...}" if _JSON.match(word) else shown(word)
            message = message.replace(repr(word), repr(safe)).replace(word, safe)
        self.exit(2, printable(f"{command}: {message}. {advice or f'See `{command} --help`.'}") + "\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        print(f"shardstore {__version__}")
        parser.exit()


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):  # the text may hold a secret, so it is not repeated
        raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"anon": true}'""") from None


def _path(text: str) -> str:
    if _JSON.match(text) and not os.path.exists(text):  # as a name, its secrets would be printed, or become a folder
        raise argparse.ArgumentTypeError("it must be a path or a URL. JSON goes after --storage-options")
    return text


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"it must be at least {least}, not {text}")
        return int(text)

    return integer


def _tile(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(.+)=([1-9][0-9]*(?:x[1-9][0-9]*)*)", text)):
        raise argparse.ArgumentTypeError(f"give a field and its tile, as in image=32x32x32, not {text!r}")
    return match[1], tuple(map(int, match[2].split("x")))


def _size(text: str) -> str:
    try:
        parse_size(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"it must be a number above 0, not {text!r}")


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the whole command line."""
    parser = _Parser(
        "shardstore",
        description="Turn pickled batches into compressed shards that PyTorch streams in bounded memory.",
        epilog="Start with: shardstore convert batches/ train.store",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, details: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {details}"
        return commands.add_parser(name, help=summary, description=description, allow_abbrev=False)

    convert = command(
        "convert",
        "convert legacy files to a store",
        "No code in them is run without --trust. If it is cut off, the same command goes on from the finished shards.",
    )
    convert.usage = "%(prog)s SOURCE [SOURCE ...] DEST [options]"
    convert.epilog = "To see which --split and --fields fit: shardstore peek SOURCE"
    flag = convert.add_argument
    flag(
        "sources",
        nargs="+",
        type=_path,
        metavar="SOURCE",
        help="a file, folder, glob, URL or store; or KEY=SOURCE for each of several that are read side by side",
    )
    flag("dest", type=_path, metavar="DEST", help="the new store's folder or URL")
    flag(
        "--split",
        choices=("none", "items", "rows"),
        help="one sample is each pickled object, whole (none, the default), each "
        "element of a list or dict (items), or each row of the arrays (rows)",
    )
    flag("--fields", nargs="+", action="extend", metavar="NAME", help="keep only these fields: x obs.y, or x,obs.y")
    flag("--format", choices=("zarr", "webdataset"), help="the shards' format (default: zarr)")
    flag(
        "--codec",
        metavar="NAME[:LEVEL]",
        help="lz4 (default), zstd, lz4hc, zlib, blosclz or none; webdataset: gzip or none. "
        "A copy or an append keeps the store's",
    )
    flag("--shard-size", type=_size, metavar="SIZE", help="the data in one shard, before compression (default: 128MiB)")
    flag(
        "--chunks",
        type=_tile,
        nargs="+",
        action="extend",
        metavar="FIELD=TILE",
        help="store a field in tiles of its last axes, as in image=32x32x32, so that patches of it read little",
    )
    existing = convert.add_mutually_exclusive_group().add_argument
    existing("--append", action="store_true", help="add the sources that are not in the store yet")
    existing("--overwrite", action="store_true", help="replace a store that is there")
    flag("--same-functions", action="store_true", help="say that --transform and --reader do what they did before")
    flag(
        "--on-error",
        choices=("raise", "skip"),
        default="raise",
        help="stop at a bad source (default), or list it and go on",
    )
    flag("--workers", type=_at_least(0), metavar="N", help="at most this many processes (default: by cores and memory)")
    flag("--distributed", action="store_true", help="share the work among the ranks that torchrun started")
    flag("--progress", action=argparse.BooleanOptionalAction, help="show a progress bar (default: on a terminal)")

    info = command("info", "show a store's size, schema and versions")
    info.add_argument("store", type=_path, metavar="STORE", help="a store's folder or URL")
    info.add_argument("--json", action="store_true", help="print JSON in place of a table")

    peek = command(
        "peek", "show what a legacy file holds, the globals that it names and the split that fits", "It runs nothing."
    )
    peek.add_argument("source", type=_path, metavar="SOURCE", help="a file, folder, glob or URL")

    verify = command("verify", "check every byte of a store", "Run it with --against before you delete the sources.")
    verify.usage = "%(prog)s STORE [--against SOURCE [SOURCE ...]] [options]"
    verify.add_argument("store", type=_path, metavar="STORE", help="a store's folder or URL")
    verify.add_argument(
        "--against", nargs="+", type=_path, metavar="SOURCE", help="also compare every value with these sources"
    )

    bench = command("bench", "measure how fast a store streams on this machine")
    flag = bench.add_argument
    flag("store", type=_path, metavar="STORE", help="a store's folder or URL")
    flag(
        "--batch-size",
        type=_at_least(1),
        metavar="N",
        help="samples in a batch (default: about 4 MB, if they can be stacked)",
    )
    flag("--shuffle", action=argparse.BooleanOptionalAction, default=True, help="shuffle, as training does (default)")
    flag("--memory", type=_size, metavar="SIZE", help="the memory budget (default: 256MiB, or the least that works)")
    flag("--seconds", type=_seconds, default=10, metavar="S", help="stop after this long (default: 10)")

    for reading in (convert, verify):
        reading.add_argument(
            "--reader", metavar="MODULE:FUNCTION", help="gets each file's path and yields its objects, as for HDF5"
        )
        reading.add_argument(
            "--transform",
            metavar="MODULE:FUNCTION",
            help="map each object with this function first; FILE.py:FUNCTION works too",
        )
        reading.add_argument(
            "--trust", action="store_true", help="let files run their own code where nothing else works"
        )
    for each in (convert, info, peek, verify, bench):
        each.add_argument("--storage-options", type=_json_object, metavar="JSON", help="options for fsspec")
    return parser
