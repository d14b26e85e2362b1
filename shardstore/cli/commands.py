"""What each command does. Each imports only what it needs."""

import glob
import json
import os
import re
from argparse import Namespace

from ..errors import CorruptStoreError, NoStoreError, ShardstoreError, amended, printable
from ..files import Location, folder_at, shown
from ..store.store import open
from ..store.stored import damage_report
from .info import describe, render
from .user_code import load_user_code

_NAMED = 10  # the sources that one error lists


def _sources(arguments: list[str]) -> list[str] | dict[str, list[str]]:
    """Take `x=X.npy y=y.npy` for a mapping, unless files have such names, as those in `year=2024/` do."""
    if not all(re.match(r"[\w-]+=.", one) and not (os.path.lexists(one) or glob.glob(one)) for one in arguments):
        return arguments
    sides: dict[str, list[str]] = {}
    for key, _, path in (one.partition("=") for one in arguments):
        sides.setdefault(key, []).append(path)
    return sides


def convert(options: Namespace) -> None:
    from ..conversion.extract import Extraction
    from ..conversion.run import ConversionJob
    from ..conversion.source_list import SourceList
    from ..conversion.summary import wants_progress
    from ..store.commit import Destination
    from ..store.sink import DEFAULT_FORMAT, DEFAULT_SHARD_SIZE

    reader, transform = load_user_code(options)
    fields = options.fields and [name for names in options.fields for name in names.split(",")]
    split = None if options.split == "none" else options.split
    job = ConversionJob(
        SourceList(_sources(options.sources), options.storage_options),
        Destination(
            folder_at(Location(options.dest, options.storage_options)),
            append=options.append,
            overwrite=options.overwrite,
        ),
        Extraction(split, fields, transform, options.trust, reader),
        (
            options.format or DEFAULT_FORMAT,
            options.codec,
            options.shard_size or DEFAULT_SHARD_SIZE,
            options.chunks and dict(options.chunks),
        ),
        options.on_error,
        options.workers,
        options.same_functions,
    )
    summary = job.run(options.distributed, wants_progress(options.progress))
    if summary is not None:
        print(summary)


def info(options: Namespace) -> None:
    facts = describe(open(options.store, storage_options=options.storage_options))
    print(json.dumps(facts, indent=2) if options.json else printable(*render(facts)))


def peek(options: Namespace) -> None:
    from ..sources.peek import peek

    print(
        peek(
            Location(options.source, options.storage_options),
            lambda source: open(source.url, storage_options=options.storage_options),
        )
    )


def verify(options: Namespace) -> None:
    from ..conversion.summary import counted, listing
    from ..conversion.verify import Comparison

    reader, transform = load_user_code(options) if options.against else (None, None)
    try:
        store = open(options.store, storage_options=options.storage_options)
    except CorruptStoreError as error:
        raise damage_report([error]) from None
    except NoStoreError as error:
        if not options.against:
            raise
        raise amended(error, "The store comes first, and its sources go after --against.") from None
    store.verify()
    print(printable(f"{shown(options.store)}: every checksum is right ({counted(len(store), 'sample')})."))
    if options.against:
        comparison = Comparison(store, transform, options.trust, reader)
        if problems := list(comparison.problems(_sources(options.against), options.storage_options)):
            cause, named = f"keep the sources: the store differs from {len(problems):,} of them.", problems[:_NAMED]
            if problems[_NAMED:]:  # the whole list is a result, and would bury the verdict if it followed it
                print(printable(*problems), flush=True)
                named.append(f"... and {len(problems) - _NAMED:,} more. Standard output lists them all.")
            raise ShardstoreError(cause, *named)
        others = len(store) - comparison.samples
        print(f"Every value of {counted(comparison.sources, 'source')} is in the store, bit for bit.")
        notes = [*comparison.caveats, *([f"{counted(others, 'sample')} came from elsewhere."] if others else [])]
        for note in notes + listing("The store does not hold {}, skipped as clutter:", comparison.left_out):
            print(printable(note))


def bench(options: Namespace) -> None:
    from .bench import measure

    store = open(options.store, storage_options=options.storage_options)
    print(measure(store, options.batch_size, options.shuffle, options.memory, options.seconds))
