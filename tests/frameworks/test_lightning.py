"""Lightning on two real ranks."""

import json
from pathlib import Path

from tests import launch
from tests.stores import ids_of, numbered
from tests.stream.jobs import flat, ranks
from tools.servers import free_port

STEPS_DONE = {"step=2": 2, "step=4": 4, "step=6": 6, "epoch=0": 4, "epoch=1": 8}  # an epoch has 4


def test_fit_validate_and_resume(tmp_path):
    store = numbered(tmp_path / "store", 101)
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = Path(__file__).with_name("lightning_job.py")
    launch.python(job, tmp_path, cwd=tmp_path, env=address, timeout=280, warm=launch.FRAMEWORKS)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for result, data in zip(results, ranks(store, 2, batch_size=16, shuffle=True)):
        steps = [[epoch, ids] for epoch in range(3) for ids in ids_of(data)]
        assert result["whole"]["train"] == steps
        assert result["limited"]["train"] == [step for number, step in enumerate(steps) if number % 4 < 2]
        for checkpoint, done in STEPS_DONE.items():
            assert result[checkpoint]["train"] == steps[done:], checkpoint
            assert result[checkpoint]["weights"] == result["whole"]["weights"], checkpoint
    assert [n for result in results for n in result["validate"]["validation"]] == list(range(101))
    assert flat(result["predict"] for result in results) == list(range(101))
