"""The command line, in this process."""

import contextlib
import io
import sys
from unittest import mock

from shardstore.cli import main


def run(*arguments, status=0):
    """Run a command, check its exit status, and return all that it printed."""
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out), mock.patch("sys.path", [*sys.path]):
        try:
            result = main(list(map(str, arguments)))
        except SystemExit as stop:
            result = stop.code
    assert result == status, out.getvalue()
    assert "For the traceback" not in out.getvalue()
    return out.getvalue()
