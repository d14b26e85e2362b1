"""An error as the command line reports it: its lines, and an exit status."""

from ..errors import ShardstoreError


def explain(error: Exception) -> tuple[list[str], int]:
    """Return the lines and the exit status. A message is never edited: its advice names the flag by itself."""
    if isinstance(error, ShardstoreError):
        return error.lines, 1
    if isinstance(error, OSError):
        return [str(error)], 1
    if isinstance(error, ValueError | TypeError):
        return [str(error)], 2
    if isinstance(error, MemoryError):
        return ["memory ran out. Free some; to convert, use fewer --workers or a smaller --shard-size."], 1
    return [f"{type(error).__name__}: {error}", "For the traceback, run it as: python -X dev -m shardstore ..."], 1
