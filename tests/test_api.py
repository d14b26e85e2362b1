"""The public names, signatures and flags. Programs rely on them for good: add to them, and change nothing."""

import inspect
import operator
import re

import pytest

import shardstore
from shardstore.cli.parser import make_parser

SIGNATURES = {
    "convert": "(sources, dest, *, split=None, fields=None, transform=None, format='zarr', codec=None, "
    "shard_size='128MiB', append=False, overwrite=False, on_error='raise', trust=False, workers=None, "
    "distributed=False, progress=None, storage_options=None, reader=None, same_functions=False, chunks=None)",
    "Writer": "(dest, *, format='zarr', codec=None, shard_size='128MiB', append=False, overwrite=False, "
    "storage_options=None, chunks=None)",
    "Writer.add": "(self, sample)",
    "Writer.add_rows": "(self, tree)",
    "open": "(url, *, fields=None, classes=(), cache_dir=None, cache_size=None, storage_options=None, version=None)",
    "Store.subset": "(self, indices)",
    "Store.random_split": "(self, lengths, seed=0, *, by=None)",
    "Store.column": "(self, path)",
    "Store.sizes": "(self, name)",
    "Store.shapes": "(self, path)",
    "Store.windows": "(self, length, *, stride=1, by=None)",
    "Store.patches": "(self, size, *, of, stride=None, at=None)",
    "Store.packed": "(self, length, *, of='input_ids', cut=False, labels='labels')",
    "Store.with_fields": "(self, fields)",
    "Store.verify": "(self)",
    "ShardDataset": "(store_or_url, *, batch_size=None, batch_limit=None, shuffle=False, seed=0, "
    "shuffle_window='64MiB', tail='even', memory=None, transform=None, collate=None, num_workers=0, device=None, "
    "rank=None, world_size=None, with_index=False, weights=None, epoch_size=None, global_batch_size=None, "
    "sample_transform=None, group=None)",
    "Pad": "(*, values=0, multiple=1, masks=None, bucket=None)",
    "moments": "(fn, dataset, *, group=None, lockstep=False)",
    "ShardDataset.set_epoch": "(self, epoch)",
    "ShardDataset.indices": "(self, step, *, epoch=None)",
    "ShardDataset.state_dict": "(self)",
    "ShardDataset.load_state_dict": "(self, state)",
    "FullBatch": "(model, loss_fn, dataset, *, reduction, count=None, penalty=None, group=None, keep_in_memory=None)",
    "FullBatch.closure": "(self)",
    "FullBatch.evaluate": "(self)",
    "FullBatch.minimize": "(self, max_iter=1000, until=None, *, options=None)",
    "gather": "(fn, dataset, *, group=None, lockstep=False)",
    "map": "(fn, dataset, dest, *, group=None, lockstep=False, resume=False, overwrite=False, progress=None, "
    "format='zarr', codec=None, shard_size='128MiB', storage_options=None, chunks=None)",
    "Record.to": "(self, *args, **kwargs)",
}
ATTRIBUTES = [
    "Store.corners",
    "Store.indices",
    "Store.schema",
    "Store.skipped",
    "Store.version",
    "ShardDataset.num_samples",
    "ShardDataset.stats",
    "ShardDataset.dataset",
    "ShardDataset.batch_size",
    *(f"TrainerMixin.get_{name}_dataloader" for name in ("train", "resumed", "eval", "test")),
    "TrainerMixin.evaluation_loop",
    *(f"TrainerMixin.{name}" for name in ("get_total_train_batch_size", "evaluate", "predict")),
    "ShardDataset.sampler",
    "ShardDataset.batch_sampler",
]
ERRORS = ["ShardstoreError", "SourceError", "CorruptStoreError"]
FLAGS = {
    "convert": "sources dest --split --fields --format --codec --shard-size --append --overwrite --on-error --workers "
    "--chunks --same-functions --distributed --progress --no-progress --reader --transform --trust --storage-options",
    "info": "store --json --storage-options",
    "peek": "source --storage-options",
    "verify": "store --against --reader --transform --trust --storage-options",
    "bench": "store --batch-size --shuffle --no-shuffle --memory --seconds --storage-options",
}


def test_exactly_these_names_are_public():
    names = set(shardstore.__all__)
    for name in shardstore.__all__:
        if isinstance(value := getattr(shardstore, name), type):
            names |= {f"{name}.{member}" for member in vars(value) if not member.startswith("_")}
    assert names == {*SIGNATURES, *ATTRIBUTES, *ERRORS, "Store", "Record", "TrainerMixin"}
    assert all(issubclass(getattr(shardstore, name), shardstore.ShardstoreError) for name in ERRORS)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(operator.attrgetter(name)(shardstore)).parameters.values()
    assert str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters])) == SIGNATURES[name]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_docstring_names_every_argument(name):
    function = operator.attrgetter(name)(shardstore)
    named = re.findall(r"^ +(\w+): |`(\w+)", inspect.getdoc(function), re.MULTILINE)
    assert set(inspect.signature(function).parameters) <= {"self", "args", "kwargs", *map("".join, named)}


def test_commands_and_flags():
    commands = next(action for action in make_parser()._actions if action.dest == "command").choices
    found = {
        name: {flag for action in parser._actions for flag in action.option_strings or [action.dest]} - {"-h", "--help"}
        for name, parser in commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}


def test_the_version_is_that_of_the_command(capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args(["--version"])
    assert re.fullmatch(r"\d+\.\d+\.\d+\S*", shardstore.__version__)
    assert capsys.readouterr().out == f"shardstore {shardstore.__version__}\n"
