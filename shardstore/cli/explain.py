"""An error as the command line reports it: a message in terms of flags, and an exit status."""

import re
from argparse import Namespace

from ..errors import ShardstoreError

# A whole word such as `fields=` or `split="rows"`, so never part of a path; and not one whose flag follows already.
_KEYWORD = re.compile(
    r'(?<!\S)(fields|memory|on_error|split|transform|trust|workers)=(?:"(\w+)"|(\d+)|True)?(?=[.,]?(?:\s|$))(?! \(--)'
)
# The same names without "=": where they are the subject of a refusal, or what to lower.
_BARE = re.compile(r"^(?:batch_size|memory|shard_size|workers)(?= must )|(?<=lower )batch_size")


def explain(error: Exception, options: Namespace) -> tuple[str, int]:
    """Return the message and the exit status for an error of the command that has these options."""
    if isinstance(error, ShardstoreError | OSError):
        return _with_flags(str(error), options), 1
    if isinstance(error, ValueError | TypeError):
        return _with_flags(str(error), options), 2
    if isinstance(error, MemoryError):
        return "memory ran out. Free some; to convert, use fewer --workers or a smaller --shard-size.", 1
    return f"{type(error).__name__}: {error}\nFor the traceback, run it as: python -X dev -m shardstore ...", 1


def _with_flags(message: str, options: Namespace) -> str:
    """Spell the library's keyword arguments as flags. One that this command lacks is `convert`'s.

    >>> _with_flags('Pass on_error="skip" or fields=.', Namespace(fields=None))
    'Pass `convert --on-error skip` or --fields.'
    """

    def flag(match: re.Match[str]) -> str:
        text = f"--{match[1].replace('_', '-')} {match[2] or match[3] or ''}".rstrip()
        return text if match[1] in options else f"`convert {text}`"

    message = _BARE.sub(lambda match: f"--{match[0].replace('_', '-')}", message)
    return _KEYWORD.sub(flag, message.replace("lower shuffle_window", "pass --no-shuffle"))
