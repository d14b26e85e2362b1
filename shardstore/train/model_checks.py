"""The models whose loss and gradient over all samples cannot be added up from batches."""

import sys
from collections.abc import Iterable

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

# Their modules are slow to import, and a model that uses one has done so.
_SHARDED = [
    ("torch.distributed.fsdp", "FullyShardedDataParallel"),
    ("torch.distributed.fsdp", "FSDPModule"),
    ("torch.distributed.tensor", "DTensor"),
    ("torch.distributed._shard.sharded_tensor", "ShardedTensor"),
]
_SHARD_MARKS = ("_is_flat_param", "_fsdp_flattened", "ds_id", "tensor_model_parallel")  # FSDP's, ZeRO-3's, Megatron's


def refuse_distributed(model: torch.nn.Module, others: Iterable[torch.Tensor] = ()) -> None:
    """Refuse a model that communicates by itself. Copying rank 0's shards to the other ranks would destroy theirs."""
    classes = tuple(filter(None, (getattr(sys.modules.get(module), name, None) for module, name in _SHARDED)))
    tensors = [*model.named_parameters(), *model.named_buffers(), *(("an optimizer's tensor", one) for one in others)]
    for name, part in (*model.named_modules(), *tensors):
        if isinstance(part, DistributedDataParallel):
            raise TypeError("FullBatch adds up gradients itself, and DDP would hang or skew them: pass model.module")
        if isinstance(part, classes) or any(vars(part).get(mark, False) is not False for mark in _SHARD_MARKS):
            raise TypeError(
                f"FullBatch needs the whole model on each rank, but {name or 'the model'} ({type(part).__name__}) is "
                "sharded, as by FSDP or tensor parallelism. Pass a plain model. To evaluate a sharded one, use gather "
                "or moments with lockstep=True."
            )


def refuse_batch_statistics(model: torch.nn.Module, premade: bool, world: int) -> None:
    """Refuse a BatchNorm whose output would depend on how samples happen to be batched, or divided among ranks."""
    for name, module in model.named_modules():
        scripted = module.original_name if isinstance(module, torch.jit.ScriptModule) else ""
        is_batch_norm = isinstance(module, _BatchNorm) or scripted in ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d")
        if not is_batch_norm or not (module.training or module.running_mean is None):
            continue
        if not premade or (world > 1 and isinstance(module, torch.nn.SyncBatchNorm)):
            way_out = "Give it running statistics and eval()" if module.running_mean is None else "Call eval() on it"
            raise ValueError(
                f"the BatchNorm layer {name or 'that is the model'} ({type(module).__name__}) normalises each batch by "
                f"its own statistics, so the loss would depend on the batch size and the number of ranks. {way_out}, "
                "use GroupNorm or LayerNorm, or store pre-made batches for a plain BatchNorm and leave out batch_size."
            )
