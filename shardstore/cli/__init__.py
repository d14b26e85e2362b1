"""The command line. It exits with 0, with 1 for bad data, and with 2 for bad usage."""

import io
import os
import re
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence

from ..errors import ShardstoreError, printable
from .parser import make_parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    options = make_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a field's name may not be in the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from . import commands  # only now, so that --help is instant

        getattr(commands, options.command)(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        message, status = _outcome(error, options)
        print(f"shardstore {options.command}: {message}", file=sys.stderr)
        return status
    except KeyboardInterrupt:
        advice = " The same command goes on from the finished shards." if options.command == "convert" else ""
        print(f"\nInterrupted.{advice}", file=sys.stderr)
        return 130
    return 0


def _outcome(error: Exception, options: Namespace) -> tuple[str, int]:
    """Return the message and the exit status."""
    if isinstance(error, ShardstoreError):
        flags = re.findall(r"--([a-z][a-z-]*)", " ".join(error.advice))
        if not all(hasattr(options, flag.replace("-", "_")) for flag in flags):  # as `peek` has no --trust
            error.advice = ("With `shardstore convert`:", *error.advice)
        return str(error), 1
    if isinstance(error, OSError | ValueError | TypeError):
        return printable(str(error)), 1 if isinstance(error, OSError) else 2
    if isinstance(error, MemoryError):
        return "memory ran out. Free some; to convert, use fewer --workers or a smaller --shard-size.", 1
    return printable(*"".join(traceback.format_exception(error)).splitlines()), 1  # it is our fault
