"""A resumed run gets the plain loop's batches, and reads no more than it must for them."""

import copy
import itertools
import multiprocessing
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from internals import generators_of
from support import assert_same_bits, plain_loop, seed, sgd
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from lean_trainer import Trainer
from lean_trainer.callbacks import SaveCheckpoints

pytestmark = pytest.mark.filterwarnings("ignore:There is no checkpoint", "ignore:This DataLoader will create")
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
reads = multiprocessing.Value("i", 0)


class Samples(Dataset):
    def __init__(self, noise=lambda: torch.rand(()) + random.random() + np.random.rand(), rows=10):
        self.noise, self.rows, self.warned = noise, rows, {}

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.warned["of something"] = True
        with reads.get_lock():
            reads.value += 1
        return torch.full((4,), index / self.rows + float(self.noise())), index % 3


class Counting(Samples):
    def __init__(self):
        self.rows, self.warned, self.count = 10, {}, 0

    def noise(self):
        self.count += 1
        return self.count / 50 + random.random()


class Seeded(Samples):
    def __init__(self):
        self.rows, self.warned, self.parts = 10, {}, {"flip": [np.random.default_rng(3)]}

    def noise(self):
        info = get_worker_info()
        return self.parts["flip"][0].random() + (info.id + info.seed % 7 / 7 if info else 0)


class Lazy(Samples):
    def __init__(self):
        self.rows, self.warned, self.rng = 10, {}, None

    def noise(self):
        self.rng = self.rng or random.Random(4)
        return self.rng.random()


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.rand(4), index % 3) for index in range(5))


class Buckets:
    """Draws as it goes, from a generator that the data set uses too."""

    def __len__(self):
        return 5

    def __iter__(self):
        for _ in range(2):
            order = random.sample(range(10), 6)
            yield from (order[:2], order[2:4], order[4:])


class ByEpoch:
    epoch = 0

    def __len__(self):
        return 10

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(10), 10))


def enclosed():
    generator = random.Random(5)
    return Samples(lambda: generator.random())


class Jitter:
    __slots__ = ("rng",)

    def __init__(self, number):
        self.rng = random.Random(number)

    def __call__(self):
        return self.rng.random()


def with_many_parts():
    parts = [Jitter(number) for number in range(40)]
    return Samples(lambda: parts[-1]())


def counting_in_a_closure():
    count = 0

    def noise():
        nonlocal count
        count += 1
        return count / 50

    return Samples(noise)


def peeked(loader):
    next(iter(loader))
    return loader


def shuffled(data, **options):
    return DataLoader(data, 2, shuffle=True, **options)


LOADERS = {
    "no workers": lambda: shuffled(Samples()),
    "a generator in a closure": lambda: shuffled(enclosed()),
    "a generator deep in the data set": lambda: shuffled(Seeded()),
    "a generator in a slot of the last of many parts": lambda: shuffled(with_many_parts()),
    "a generator that is made on first use": lambda: shuffled(Lazy()),
    "a sampler that counts its epochs": lambda: DataLoader(Samples(), 2, sampler=ByEpoch()),
    "workers": lambda: shuffled(Samples(), num_workers=2),
    "persistent workers": lambda: shuffled(Samples(), **PERSISTENT),
    "persistent workers with their own generators": lambda: shuffled(Seeded(), **PERSISTENT),
    "persistent workers that count": lambda: shuffled(Counting(), **PERSISTENT),
    "persistent workers that were started before": lambda: peeked(shuffled(Samples(), **PERSISTENT)),
    "persistent workers on a stream": lambda: DataLoader(Stream(), 2, **PERSISTENT),
}


def check(folder, make_loader, stops, epochs, dropout=0.2):
    start = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, affine=False), nn.Dropout(dropout), nn.Linear(8, 3))
    start[1] = nn.Identity() if isinstance(make_loader().dataset, Stream) else start[1]  # It has batches of one row.
    reference = copy.deepcopy(start)
    seed(2)
    plain_loop(reference, make_loader(), epochs=epochs)
    for stop in (*stops, None):
        seed(2)
        loader, model = make_loader(), copy.deepcopy(start)
        seed(1 if stop == stops[0] else 9)
        trainer = Trainer(model, optimizer=sgd, quiet=True, callbacks=[SaveCheckpoints(folder)])
        trainer.fit(loader, epochs=epochs, steps=stop, resume=folder)
    assert_same_bits(model, reference)


@pytest.mark.parametrize("name", LOADERS)
def test_a_run_in_parts_is_the_plain_loop(tmp_path, name):
    check(tmp_path, LOADERS[name], stops=(3, 5, 12), epochs=3)


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: shuffled(Counting()),
        lambda: shuffled(counting_in_a_closure()),
        lambda: shuffled(Samples(itertools.count().__next__)),
        lambda: DataLoader(Samples(), batch_sampler=Buckets()),
    ],
)
def test_what_cannot_be_passed_over_is_read_again(tmp_path, make_loader):
    check(tmp_path, make_loader, stops=(4,), epochs=1)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, PERSISTENT])
def test_resuming_reads_about_what_it_trains_on(tmp_path, options):
    for steps in (91, 92):
        reads.value = 0
        trainer = Trainer(nn.Linear(4, 3), quiet=True, callbacks=[SaveCheckpoints(tmp_path)])
        trainer.fit(shuffled(Samples(rows=100), **options), steps=steps, resume=tmp_path)
        del trainer
    assert 2 <= reads.value <= (16 if options else 2)


def test_persistent_workers_serve_their_loader_after_the_run(tmp_path):
    ours, theirs = LOADERS["persistent workers"](), LOADERS["persistent workers"]()
    plain_loop(nn.Linear(4, 3), theirs)
    expected = list(theirs)
    trainer = Trainer(nn.Linear(4, 3), quiet=True, callbacks=[SaveCheckpoints(tmp_path)])
    seed(1)
    trainer.fit(ours)
    torch.testing.assert_close(list(ours), expected, rtol=0, atol=0)
    assert (ours.collate_fn, ours.worker_init_fn) == (theirs.collate_fn, None)


def test_generators_keep_the_names_that_checkpoints_have_for_them():
    data = Samples()
    data.alias = data.transform = SimpleNamespace(transforms=[SimpleNamespace(rng=random.Random()) for _ in range(40)])
    found = generators_of(DataLoader(data))
    assert found["loader.dataset.transform.transforms.39:rng"] is data.transform.transforms[39].rng
