"""PyG graphs under Lightning DDP, where each rank used to hold the whole list.

    python examples/graphs_lightning.py

Needs lightning and torch_geometric. Prints each rank's peak memory, beside its peak once it loads the list.
"""

import gc
import os
import pickle
import resource
import sys
import tempfile
from pathlib import Path

import lightning
import torch
import torch.distributed.nn.functional  # now, or the first optimizer does: it then keeps the group, and the exit aborts
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, global_mean_pool

import shardstore

FILES, GRAPHS_PER_FILE, FEATURES = 12, 100, 256


def write_pickles(folder):
    folder.mkdir()
    for number in range(FILES):
        graphs = []
        for nodes in torch.randint(100, 300, (GRAPHS_PER_FILE,)).tolist():
            label = torch.randint(2, (1,))
            x = torch.rand(nodes, FEATURES) - 0.5 + 0.1 * (label - 0.5)
            graphs.append(Data(x=x, edge_index=torch.randint(nodes, (2, 3 * nodes)), y=label))
        (folder / f"graphs_{number}.pkl").write_bytes(pickle.dumps(graphs))


def peak_memory():
    """Return the most megabytes that this process has had resident."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = GCNConv(FEATURES, 16), torch.nn.Linear(16, 2)

    def training_step(self, batch):
        hidden = self.convolution(batch.x, batch.edge_index).relu()
        loss = torch.nn.functional.cross_entropy(self.head(global_mean_pool(hidden, batch.batch)), batch.y)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=batch.num_graphs)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class CompareMemory(lightning.Callback):
    def __init__(self, pickles):
        self.pickles = pickles

    def on_train_end(self, trainer, model):
        streaming = peak_memory()
        graphs = [graph for path in self.pickles.iterdir() for graph in pickle.loads(path.read_bytes())]
        report = f"rank {trainer.global_rank}: {streaming:,.0f} MB streaming, {peak_memory():,.0f} MB"
        print(f"{report} with all {len(graphs):,} graphs in RAM\n", end="", flush=True)


class EndGroup(lightning.Callback):
    """Lightning leaves a gloo group open, which can abort the exit."""

    def teardown(self, trainer, model, stage):
        gc.collect()  # a DDP wrapper that outlives its group can hang the exit, and Lightning has dropped its own
        torch.distributed.destroy_process_group()


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        os.environ["TMPDIR"] = tempfile.tempdir = name  # PyG and Lightning never remove their temporary files
        pickles = Path(name, "pickles")
        write_pickles(pickles)
        store = shardstore.convert(pickles, Path(name, "graphs.store"), split="items")

        # It is built before the ranks exist, and finds its own rank later. Lightning takes it as the loader.
        data = shardstore.ShardDataset(store, batch_size=20, shuffle=True, shuffle_window="16MB", memory="80MB")
        gpus = torch.cuda.device_count()
        trainer = lightning.Trainer(
            accelerator="cuda" if gpus else "cpu",
            devices=min(2, gpus or 2),
            strategy="ddp_spawn",
            max_epochs=1,
            callbacks=[CompareMemory(pickles), EndGroup()],
            default_root_dir=name,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Classifier(), data)
        print(f"mean loss: {trainer.callback_metrics['loss']:.3f} (guessing gives 0.693)")


if __name__ == "__main__":
    main()
