"""Scenarios in which each sample must count once."""

import copy
import time
import warnings
from pathlib import Path

import pytest
import torch
from distributed.ranks import RANK, SIZE, everyones
from internals import sharded_loader, world_on
from support import (
    classes,
    default_loss,
    drift,
    plain_loop,
    seed,
    sgd,
    tower,
)
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from lean_trainer import Trainer


def a_data_loader_is_dealt():
    import torchmetrics

    model, data = tower(1), TensorDataset(*classes(4 * SIZE * 2 + 3, 1)[0])
    reference, ours = copy.deepcopy(model), copy.deepcopy(model)
    plain_loop(reference, DataLoader(data, 4 * SIZE, shuffle=True), epochs=2)
    seed(1 + RANK)
    nn.init.normal_(ours[0].weight) if RANK else None
    f1 = torchmetrics.F1Score("multiclass", num_classes=4, average="macro")
    metrics = {"f1": f1, "area": torchmetrics.AUROC("multiclass", num_classes=4)}
    trainer = Trainer(ours, optimizer=sgd, fidelity="exact", metrics=metrics, quiet=True)
    assert (trainer.rank, trainer.ranks) == (RANK, SIZE)
    assert len(trainer.fit(DataLoader(data, 4, shuffle=True), epochs=2).losses) == 6
    assert drift(ours, reference, model) < 1e-4
    inputs, target = data.tensors
    expected = {"loss": default_loss(reference, data.tensors).item()}
    expected["f1"] = torchmetrics.functional.f1_score(
        reference(inputs), target, "multiclass", num_classes=4, average="macro"
    ).item()
    expected["area"] = torchmetrics.functional.auroc(reference(inputs), target, "multiclass", num_classes=4).item()
    for rows in (4, 100):
        assert trainer.evaluate(DataLoader(data, rows)) == pytest.approx(expected, rel=1e-4)
    assert len(trainer.fit(DataLoader(data, 4, sampler=DistributedSampler(data))).losses) == 3


class Stream(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ([torch.tensor(number)] for number in self.numbers)

    def __len__(self):
        return len(self.numbers)


class Files(Dataset):
    """Nothing but its samples tells what it holds. `noise` is added to one part of each."""

    def __init__(self, numbers, noise=lambda: torch.rand(())):
        self.names, self.noise = [f"{number}.bin" for number in numbers], noise

    def __getitem__(self, index):
        return [int(self.names[index].removesuffix(".bin")), self.noise()]

    def __len__(self):
        return len(self.names)


class Shuffled(Stream):
    def __iter__(self):
        return ([self.numbers[at], torch.rand(())] for at in torch.randperm(len(self.numbers)))


def each_sample_counts_once():
    def dealt(loader, shard=None):
        share = sharded_loader(loader, world_on(torch.device("cpu"), even_alone=True), shard)
        numbers = [number for batch in share for number in batch[0].tolist()]
        assert not hasattr(loader, "__len__") or len(share) == -(-len(numbers) // 2)
        return sorted(number for each in everyones(numbers) for number in each)

    seed(RANK)
    everything, mine, unseeded = TensorDataset(torch.arange(15)), [*range(RANK, 15, SIZE)], lambda: time.time_ns()
    copies = everything, Stream(range(15)), Shuffled(range(15)), Files(range(15)), Files(range(15), unseeded)
    shares = (
        Subset(everything, mine),
        TensorDataset(torch.tensor(mine)),
        Stream(mine),
        Files(mine),
        Files(mine, unseeded),
    )
    samplers = SubsetRandomSampler(mine), SubsetRandomSampler(range(15)), DistributedSampler(everything, SIZE, RANK)
    with warnings.catch_warnings(action="error"):
        for data in (*copies, *shares):
            assert dealt(DataLoader(data, 2)) == [*range(15)], data
        for sampler in samplers:
            assert dealt(DataLoader(everything, 2, sampler=sampler)) == [*range(15)], sampler
        for data in (everything, Stream(range(16))):
            assert len(dealt(DataLoader(data, 2, drop_last=True))) == len(data) - len(data) % (2 * SIZE)
        assert dealt(list(DataLoader(everything, 2))) == [*range(15)]
        assert dealt(batch for batch in DataLoader(everything, 2, shuffle=True)) == [*range(15)]
        paths = [Path(str(number)) for number in mine]
        assert dealt(DataLoader(paths, 2, collate_fn=lambda some: [torch.tensor([int(p.name) for p in some])])) == [
            *range(15)
        ]
        assert dealt(DataLoader(Files(range(RANK, 4000, SIZE)), 2)) == [*range(4000)]
    reordered = Files(torch.randperm(2000).tolist())
    for data in (Subset(everything, range(RANK, RANK + 8)), reordered, Stream(range(RANK, 15))):
        with pytest.raises(ValueError, match="shard_data=False"):
            dealt(DataLoader(data, 2))
    assert len(dealt(DataLoader(reordered, 2), False)) == 2000 * SIZE
    with pytest.raises(ValueError, match="rows in common"):
        dealt(list(DataLoader(everything, 4, shuffle=True)))


def a_metric_that_cannot_be_joined_is_refused():
    class Rows:
        reset = update = compute = print

    with pytest.raises(ValueError, match="only one rank's share"):
        Trainer(tower(1), metrics={"rows": Rows()})
