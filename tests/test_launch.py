"""A warm process must behave as a new one does, or the tests that use it would prove nothing."""

import os
import signal
import subprocess

import pytest

from tests import launch

PROGRAM = """
import atexit, os, subprocess, sys, tempfile

atexit.register(print, "at exit")
print(__name__, sys.argv[1:], sys.path[:2], os.getcwd(), os.environ["GIVEN"], tempfile.gettempdir())
print([name for name in sys.modules if name.startswith("shardstore")])
ours, theirs = os.pipe()
subprocess.run([sys.executable, "-c", f"import os; os.write({theirs}, b'from a child')"], pass_fds=[theirs])
os.close(theirs)
print(open(ours).read(), file=sys.stderr)
sys.exit(3)
"""


@pytest.mark.parametrize("form", [["-c", PROGRAM], ["-m", "program"], ["program.py"]], ids=["code", "module", "script"])
def test_a_warm_process_sees_and_says_what_a_new_one_does(tmp_path, form):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = {"cwd": tmp_path, "env": {"GIVEN": "a b", "TMPDIR": str(tmp_path)}, "status": 3}
    new, warm = (launch.python(*form, "x y", warm=modules, **options) for modules in ((), launch.OPTIMIZERS))
    assert warm.stdout == new.stdout
    assert warm.stderr == new.stderr == "from a child\n"


def test_an_error_or_a_signal_shows_in_the_status():
    assert "ZeroDivisionError" in launch.python("-c", "1 / 0", status=1, warm=launch.TORCH).stderr
    launch.python("-c", "import os; os.kill(os.getpid(), 9)", status=-9, warm=launch.TORCH)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_warm_process_can_be_ended(number):
    process = launch.start("-c", "import time; print(flush=True); time.sleep(100)", warm=launch.TORCH)
    process.stdout.readline()
    process.send_signal(number)
    launch.finish(process, timeout=30, status=-number)  # it returns once nothing holds the output open


def test_a_process_that_hangs_is_an_error():
    with pytest.raises(subprocess.TimeoutExpired):
        launch.python("-c", "import time; time.sleep(100)", timeout=0.1)


def test_gpus_are_hidden_unless_they_are_asked_for(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    program = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], end='')"
    assert [launch.python("-c", program, gpus=gpus).stdout for gpus in (False, True)] == ["", "0,1"]


def draws():
    import numpy as np
    import torch

    return os.getpid(), os.environ["RANK"], torch.rand(2).tolist(), np.random.rand()


def test_ranks_are_processes_with_random_numbers_of_their_own():
    first, second = launch.torchrun(2, draws)
    assert all(one != other for one, other in zip(first, second, strict=True))
