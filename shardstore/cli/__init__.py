"""The command line. It exits with 0, with 1 for bad data, and with 2 for bad usage."""

import os
import sys
from collections.abc import Sequence

from ..errors import ShardstoreError, printable
from .parser import make_parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    options = make_parser().parse_args(arguments)
    from . import commands  # only now, so that --help is instant

    try:
        getattr(commands, options.command)(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ShardstoreError, OSError, ValueError, TypeError) as error:
        print(f"shardstore {options.command}: {printable(str(error))}", file=sys.stderr)
        return 1 if isinstance(error, ShardstoreError | OSError) else 2
    except KeyboardInterrupt:
        advice = " The same command goes on from the finished shards." if options.command == "convert" else ""
        print(f"\nInterrupted.{advice}", file=sys.stderr)
        return 130
    return 0
