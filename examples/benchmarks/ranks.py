"""A llama step under each strategy for several ranks, beside the same torch wrapper set up by hand.

    torchrun --nproc_per_node=1 examples/benchmarks/ranks.py

Both sides clip, use AdamW and compute in bf16. The planner may add nothing, so that only the wrappers are compared.
"""

import argparse
import copy
import gc
import itertools
import os
import statistics
import time

import torch
import torch.distributed as dist
from loop import RATE
from measure import built
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from workloads import Batch

from lean_trainer import Engine

_WARM_UP, _MEASURED = 4, 10
_PRECISION = {"ddp": "autocast", "shard_optimizer": "half", "shard_weights": "half"}
_ADDITIONS = ["compile", "cuda_graph", "chunked_loss", "checkpointing", "microbatch", "autocast", "half"]


def median_step(ends: list[float]) -> float:
    return statistics.median(end - start for start, end in itertools.pairwise(ends[_WARM_UP - 1 :]))


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def by_hand(model: nn.Module, batch: Batch, way: str) -> tuple[float, float]:
    if way == "ddp":
        model = nn.parallel.DistributedDataParallel(model.cuda(), gradient_as_bucket_view=True)
    else:
        policy = MixedPrecisionPolicy(torch.bfloat16)
        for layer in model.model.layers:
            fully_shard(layer, mp_policy=policy, reshard_after_forward=way == "shard_weights")
        fully_shard(model, mp_policy=policy)
    optimizer, ends = torch.optim.AdamW(model.parameters(), RATE, fused=True), []
    for _ in range(_WARM_UP + _MEASURED):
        with torch.autocast("cuda", torch.bfloat16, enabled=way == "ddp"):
            loss = model(**{name: tensor.cuda(non_blocking=True) for name, tensor in batch.items()}).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(now())
    return median_step(ends), loss.item()


def lean(model: nn.Module, batch: Batch, way: str) -> tuple[float, float]:
    optimizer, ends, strategies = torch.optim.AdamW(model.parameters(), RATE, fused=True), [], [way, _PRECISION[way]]
    exclude = [name for name in _ADDITIONS if name not in strategies]
    with Engine(model, optimizer, clip_norm=1.0, strategies=strategies, exclude=exclude) as engine:
        for _ in range(_WARM_UP + _MEASURED):
            result = engine.step(lambda part: model(**part).loss, batch)
            ends.append(now())
    return median_step(ends), result.loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=list(_PRECISION))
    parser.add_argument("--rows", type=int, default=4, help="sequences of 2,048 tokens on each rank")
    arguments = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model, (batch,) = built("llama")
    batch = {name: tensor[: arguments.rows] for name, tensor in batch.items()}
    for way in arguments.ways:
        found = []
        for run in (lean, by_hand):
            found.append(run(copy.deepcopy(model), batch, way))
            gc.collect()
            torch.cuda.empty_cache()
        (ours, our_loss), (theirs, their_loss) = found
        if dist.get_rank() == 0:
            print(
                f"{way}: {ours * 1e3:.0f} ms against {theirs * 1e3:.0f} ms by hand ({ours / theirs - 1:+.1%}); the "
                f"last loss is {our_loss:.3f} against {their_loss:.3f}",
                flush=True,
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
