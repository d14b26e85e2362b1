"""The command line. It exits with 0, with 1 for bad data, and with 2 for bad usage."""

import io
import os
import sys
from collections.abc import Sequence

from ..errors import printable
from .explain import explain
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
        lines, status = explain(error)
        print(f"shardstore {options.command}: {printable(*lines)}", file=sys.stderr)
        return status
    except KeyboardInterrupt:
        advice = " The same command goes on from the finished shards." if options.command == "convert" else ""
        print(f"\nInterrupted.{advice}", file=sys.stderr)
        return 130
    return 0
