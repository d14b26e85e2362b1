"""In a packed row, a real model gives each document the logits that it gives it alone."""

import numpy as np
import pytest
import torch
import transformers

import shardstore
from tests.stores import write


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rng = np.random.default_rng(0)
    samples = [
        {"input_ids": rng.integers(1, 30, n).tolist(), "attention_mask": [1] * n} for n in rng.integers(2, 14, 12)
    ]
    return write(tmp_path_factory.mktemp("corpus"), samples)


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=30, initializer_range=0.2, **sizes))


def worst_difference(model, batch, logits):
    """Compare with each document alone. Also return how many there were."""
    differences = []
    for tokens, positions, own in zip(batch["input_ids"], batch["position_ids"], logits):
        starts = (positions == 0).nonzero()[1:, 0]
        for document, packed in zip(tokens.tensor_split(starts), own.tensor_split(starts)):
            if document.any():
                differences.append((model(document[None]).logits[0] - packed).abs().max().item())
    return max(differences), len(differences)


@pytest.mark.parametrize("cut", [False, True])
def test_in_the_manuals_plain_loop(corpus, model, cut):
    (batch,) = shardstore.ShardDataset(corpus.packed(24, cut=cut), batch_size=8)
    worst, count = worst_difference(model, batch, model(**batch, use_cache=False).logits)
    assert worst < 1e-4
    assert count >= len(corpus)
    masked = model(**batch, attention_mask=torch.ones_like(batch["input_ids"]), use_cache=False)
    assert worst_difference(model, batch, masked.logits)[0] > 0.01, "the mask is left out for a reason"


def test_under_the_trainer(corpus, model, tmp_path):
    found = []

    class Trainer(shardstore.TrainerMixin, transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **more):
            loss, outputs = super().compute_loss(model, dict(inputs), return_outputs=True, **more)
            found.append(worst_difference(model, inputs, outputs.logits))
            return (loss, outputs) if return_outputs else loss

    data = shardstore.ShardDataset(corpus.packed(24), batch_size=2, shuffle=True)
    arguments = transformers.TrainingArguments(
        tmp_path, num_train_epochs=1, report_to=[], save_strategy="no", use_cpu=True
    )
    trainer = Trainer(
        model, arguments, train_dataset=data, eval_dataset=shardstore.ShardDataset(corpus.packed(24), batch_size=2)
    )
    trainer.train()
    trainer.evaluate()
    worst, counts = zip(*found)
    assert max(worst) < 1e-4
    assert sum(counts) == 2 * len(corpus)
