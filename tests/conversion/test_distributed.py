"""Ranks that share one conversion."""

import pytest

import shardstore
from tests.launch import python, torchrun, torchrun_arguments

from .legacy import SMALL, SMALL_FLAGS, WATCHED, batches, files_of, logged, watched


def convert_together(folder):
    import torch
    import torch.distributed as dist

    def convert(sources, dest, **options):
        return shardstore.convert(folder / sources, folder / dest, distributed=True, **SMALL, **options)

    lengths = [len(convert("batches", "shared", transform=watched)) for _ in range(2)]
    assert not dist.is_initialized()
    dist.init_process_group("gloo")  # the script's own group, after two that convert started and ended
    with pytest.raises(shardstore.SourceError, match=r"batch_1\.pkl"):
        convert("bad", "failed")
    with pytest.raises(shardstore.ShardstoreError, match="not one folder"):
        convert("batches", f"apart{dist.get_rank()}")
    lengths += [len(convert("batches", "grown")), len(convert("more", "grown", append=True))]
    total = torch.ones(1)
    dist.all_reduce(total)
    return lengths, total.item()


def test_ranks_share_the_work_and_fail_together(sources, tmp_path, log):
    batches(tmp_path / "more", [6])
    (batches(tmp_path / "bad", range(4)) / "batch_1.pkl").write_bytes(b"\x80\x04")
    assert torchrun(2, convert_together, tmp_path, backend=None) == [([300, 300, 300, 350], 2)] * 2
    numbers, processes = zip(*logged(log))
    assert (sorted(numbers), len(set(processes))) == ([0, *range(6)], 2)  # the rerun tries one object
    shardstore.convert(sources, tmp_path / "alone", transform=watched, **SMALL)
    assert files_of(tmp_path / "shared") == files_of(tmp_path / "alone")
    with pytest.raises(shardstore.ShardstoreError, match="unfinished"):
        shardstore.open(tmp_path / "failed")


def test_the_command_runs_under_torchrun(sources, dest, log):
    command = ["-m", "shardstore", "convert", sources, dest, "--distributed", *SMALL_FLAGS, *WATCHED]
    assert python(*torchrun_arguments(2), *command).stdout.count("Converted 6 sources") == 1
    assert len({process for _, process in logged(log)}) == 2
    assert len(shardstore.open(dest)) == 300
