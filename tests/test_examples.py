"""Each example runs as a user would run it, and prints figures that show its problem solved."""

import re
from itertools import pairwise

import pytest

from tests import launch

# Every process that the demo starts imports this first, and then lacks what a base install lacks.
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys("scipy torch_geometric dgl pandas zarr lz4 backports.zstd lightning pytest".split()))
"""

# Threads of gloo that outlive destroy_process_group() hang or abort one exit in many. This makes every such run fail.
# It can blame the first optimizer's imports only if torch._dynamo has not been imported beforehand.
NO_GLOO_LEFT = """
import atexit, contextlib, glob, os, pathlib, sys, time

def check():
    for _ in range(100):  # a thread that has been joined is listed a moment longer
        with contextlib.suppress(OSError):
            if not any("gloo" in pathlib.Path(name).read_text() for name in glob.glob("/proc/self/task/*/comm")):
                return
        time.sleep(0.02)
    print("gloo's threads outlive their group", file=sys.stderr, flush=True)
    os._exit(1)

atexit.register(check)
if dist := sys.modules.get("torch.distributed"):
    dist.destroy_process_group = lambda destroy=dist.destroy_process_group: destroy() or check()
"""


@pytest.fixture
def run(tmp_path):
    def run(name, *arguments, first="", warm=launch.TORCH):
        """Return a function that finds the numbers, marked "#", in each line of output that fits a pattern."""
        scratch = tmp_path / "scratch"
        scratch.mkdir()
        (tmp_path / "sitecustomize.py").write_text(NO_GLOO_LEFT + first)
        env = {"PYTHONPATH": f"{tmp_path}:{launch.ROOT}"}
        env |= {"TMPDIR": str(scratch), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "torch")}
        script = launch.ROOT / "examples" / name
        out = launch.python(script, *arguments, env=env, cwd=scratch, timeout=280, warm=warm, gpus=True).stdout
        assert list(scratch.iterdir()) == []

        def figures(pattern):
            matches = re.finditer(pattern.replace("#", r"(\d[\d,.]*|nan)"), out)
            found = [[float(number.replace(",", "")) for number in match.groups()] for match in matches]
            assert found, f"{pattern!r} is not in:\n{out}"
            return found

        return figures

    return run


def test_demo(run):
    figures = run("demo.py", "--batches=5", "--steps=2", first=WITHOUT_EXTRAS)
    losses = [loss for [loss] in figures(r"step \d: loss #")]
    assert len(losses) == 3
    assert all(later < earlier for earlier, later in pairwise(losses))
    assert figures("data: # MB") == [[80]]
    assert [rank for rank, peak in figures("rank # peak memory: # MB") if peak > 0] == [0, 1]


def test_graphs_lightning(run):
    figures = run("graphs_lightning.py", warm=launch.FRAMEWORKS)
    ranks = figures("# MB streaming, # MB with all")
    assert len(ranks) == 2
    assert all(in_ram > streaming + 100 for streaming, in_ram in ranks)
    assert figures("mean loss: # ")[0][0] < 0.5


def test_volumes_cnn(run):
    figures = run("volumes_cnn.py", "--two-devices")
    [[scan, usual]] = figures("each scan: # MB, #% foreground")
    ranks = figures("read # MB for # patches, #% foreground")
    assert len(ranks) == 2
    assert all(read / patches < scan / 6 and share > 5 * usual for read, patches, share in ranks)
    assert figures("Dice of # stitched scans: #")[0][1] > 0.7


def test_graphs_dgl(run):
    figures = run("graphs_dgl.py", warm=launch.OPTIMIZERS)
    whole, fixed, limited = figures("largest step # nodes and # MB of activations; .* mean loss #")
    assert limited[0] <= 2000 < 0.75 * fixed[0]
    assert whole[0] == 20_000
    assert whole[1] > 8 * limited[1]
    assert limited[1] / fixed[1] == pytest.approx(limited[0] / fixed[0], rel=0.05)  # memory follows the nodes
    assert max(fixed[2], limited[2]) < 0.5


def test_force_field(run):
    figures = run("force_field.py")
    few, _, many = figures(r"batches \(# MB\): peak memory # MB")
    assert many[1] - few[1] < (many[0] - few[0]) / 4
    [goal] = figures("goal: energy RMSE #, force RMSE #")
    fits = figures("checkpoint: energy RMSE #, force RMSE #")
    assert len(fits) == 2
    assert all(reached <= wanted for fit in fits for reached, wanted in zip(fit, goal))


def test_tall_table(run):
    figures = run("tall_table.py", warm=launch.OPTIMIZERS)
    [[loss, rows]] = figures(r"ShardDataset: [\d,]+ rows/s; loss # after # rows")
    assert rows == 4_000_000
    assert loss < 0.01
    figures("DataLoader: # rows/s")


def test_forecasting(run):
    figures = run("forecasting.py", warm=launch.OPTIMIZERS)
    assert figures("ends at hour #, and validation starts at hour #") == [[2399, 2400]]
    [[error, naive]] = figures("forecasts: #, against #")
    assert error < 0.9 * naive


def test_language_model(run):
    figures = run("language_model.py")
    before, after = figures("# ranks: # steps, loss #, #% real")
    assert (before[0], after[0]) == (2, 3)
    assert after[2] < 2
    assert min(before[3], after[3]) >= 98
    assert figures("# rows, # of them") == [[1000, 700]]
    assert figures("# skipped, # repeated") == [[0, 0]]
