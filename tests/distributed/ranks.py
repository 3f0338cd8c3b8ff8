"""What the scenarios share. Each runs in every process of a launch, and every rank checks its own model."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from support import (
    assert_untouched,
    default_loss,
    drift,
    plain_loop,
    sgd,
    with_loss,
)

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
WAYS = ("ddp", "shard_optimizer", "shard_weights")
FOLDER = Path(sys.argv[1])


def everyones(value):
    found = [None] * SIZE
    dist.all_gather_object(found, value)
    return found


def own(batches):
    """This rank's rows of each batch. A last batch with too few leaves some ranks without any."""

    def part(tensor):
        return tensor.tensor_split(SIZE)[RANK]

    parts = [{k: part(t) for k, t in b.items()} if isinstance(b, dict) else [part(t) for t in b] for b in batches]
    return [batch for batch in parts if len(next(iter(batch.values() if isinstance(batch, dict) else batch)))]


def check(model, batches, *, loss=default_loss, optimizer=sgd, clip_norm=None, tolerance=1e-4, budget=None, **options):
    """Against one process on the joined batches."""
    ours, reference = copy.deepcopy(model), copy.deepcopy(model)
    losses = plain_loop(reference, batches, loss, optimizer, clip_norm)
    options = {"optimizer": optimizer, "clip_norm": clip_norm, "fidelity": "exact", "quiet": True} | options
    trainer = with_loss(loss)(ours, budget, **options)
    result = trainer.fit(own(batches))
    assert drift(ours, reference, model) <= tolerance, (drift(ours, reference, model), result.plan)
    assert result.losses == pytest.approx(losses, rel=tolerance)
    assert_untouched(ours)
    assert len(result.peak_bytes_by_rank) == len(result.memory._ranks) == SIZE
    if SIZE > 1:
        assert len(set(everyones((str(result.plan.strategies), sum(p.sum().item() for p in ours.parameters()))))) == 1
    return trainer, result


def names(result):
    return {strategy.name for strategy in result.plan.strategies}


def on_meta_beyond_rank_0(model):
    return copy.deepcopy(model).to("meta" if RANK else "cpu")
