from tests import launch
from tests.stores import numbered

SCRIPT = """
import multiprocessing, sys, torch, shardstore

torch.set_num_threads(2)
data = shardstore.ShardDataset(sys.argv[1], batch_size=100, shuffle=True)
list(data)
child = multiprocessing.get_context("fork").Process(target=lambda: [list(data), torch.ones(10**6).sum()], daemon=True)
child.start()
child.join(60)
sys.exit(child.exitcode != 0)
"""


def test_a_dataset_starts_none_of_torchs_threads_which_would_hang_a_forked_child(tmp_path):
    numbered(tmp_path, 1000)
    launch.python("-c", SCRIPT, tmp_path, env={"OMP_NUM_THREADS": "2"})
