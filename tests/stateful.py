"""Losses that keep state, each in another place. A factory gives a new loss, and a way to read what it has kept."""

import collections
import datetime
import enum
import functools
import logging
import queue
import random
import sys
import types
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from lean_trainer import Trainer

CALLS = 0
SEEN = []


def shifted(model, batch, shift):
    return F.mse_loss(model(batch[0]), batch[1] + shift)


def centre_in_a_module():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(4))

        def forward(self, model, batch):
            loss = shifted(model, batch, 3 - self.centre)
            self.centre = 0.7 * self.centre + 0.3 * (batch[1] + 3).mean(0).cpu().to(self.centre.device)
            return loss

    criterion = Centred()
    return lambda model, batch: criterion.to(batch[1].device)(model, batch), lambda: criterion.centre.tolist()


def counter_in_a_cell():
    rows = 0

    def loss(model, batch):
        nonlocal rows
        rows += len(batch[0])
        return shifted(model, batch, rows / 100)

    return loss, lambda: rows


def _count_globally(model, batch):
    global CALLS
    CALLS += 1
    SEEN.append(float(batch[1].sum()))
    return shifted(model, batch, CALLS + SEEN[0] / 100)


def globals_of_a_helper():
    global CALLS
    CALLS = 0
    SEEN.clear()
    return lambda model, batch: _count_globally(model, batch), lambda: (CALLS, list(SEEN))


def attribute_of_a_python_module():
    settings = sys.modules["settings_of_a_run"] = types.ModuleType("settings_of_a_run")
    settings.rows = 0

    def loss(model, batch):
        settings.rows += len(batch[0])
        return shifted(model, batch, settings.rows / 100)

    return loss, lambda: settings.rows


def class_attribute():
    class Loss:
        rows = 0

        def __call__(self, model, batch):
            type(self).rows += len(batch[0])
            return shifted(model, batch, self.rows / 100)

    return Loss(), lambda: Loss.rows


def slots_behind_a_bound_method():
    @dataclass(slots=True)
    class Meter:
        total: float = 0.0
        history: list = field(default_factory=list)

        def loss(self, model, batch):
            self.total += float(batch[1].abs().mean())
            self.history.append(self.total)
            return shifted(model, batch, self.total)

    meter = Meter()
    return meter.loss, lambda: (meter.total, meter.history)


def default_argument_of_a_partial():
    def loss(model, batch, counts, seen=[]):  # noqa: B006
        seen.append(1)
        counts["rows"] += len(batch[0])
        return shifted(model, batch, len(seen) + counts["rows"] / 100)

    counts = collections.Counter()
    return functools.partial(loss, counts=counts), lambda: dict(counts)


def array(size):
    table = np.zeros(size)

    def loss(model, batch):
        table[size // 2] += float(batch[1].abs().mean())
        return shifted(model, batch, float(table[size // 2]))

    return loss, lambda: float(table.sum())


def large_tensor_written_in_place():
    bank = torch.zeros(2048)

    def loss(model, batch):
        bank[7] += batch[1].abs().mean().cpu()
        return shifted(model, batch, float(bank[7]))

    return loss, lambda: float(bank.sum())


def long_list_written_in_the_middle():
    table = [0.0] * 40_000

    def loss(model, batch):
        table[12_345] += float(batch[1].abs().mean())
        return shifted(model, batch, table[12_345])

    return loss, lambda: sum(table)


def long_full_deque():
    bank = collections.deque([0.0] * 20_000, maxlen=20_000)

    def loss(model, batch):
        bank.append(float(batch[1].abs().mean()))
        return shifted(model, batch, bank[-1] + bank[-2] + bank[-3])

    return loss, lambda: sum(bank)


def records_in_a_long_table():
    records = {key: types.SimpleNamespace(rows=0) for key in range(400)}

    def loss(model, batch):
        records[300].rows += len(batch[0])
        return shifted(model, batch, records[300].rows / 100)

    return loss, lambda: records[300].rows


def queue_of_new_objects():
    @dataclass
    class Entry:
        mean: torch.Tensor

    owner = types.SimpleNamespace(queue=[])

    def loss(model, batch):
        value = shifted(model, batch, sum(entry.mean for entry in owner.queue))
        owner.queue = [*owner.queue, Entry(batch[1].abs().mean(0))][-2:]
        return value

    return loss, lambda: [entry.mean.tolist() for entry in owner.queue]


def generators_in_a_closure():
    own, numpy = random.Random(3), np.random.default_rng(3)
    return lambda model, batch: shifted(model, batch, own.random() + numpy.random()), own.getstate


def end_of_a_long_chain():
    first = link = types.SimpleNamespace(rows=0)
    for _ in range(40):
        first = types.SimpleNamespace(next=first)

    def loss(model, batch, start=first):
        while hasattr(start, "next"):
            start = start.next
        start.rows += len(batch[0])
        return shifted(model, batch, start.rows / 100)

    return loss, lambda: link.rows


def written_through_data():
    centre = torch.zeros(4)

    def loss(model, batch):
        centre.data.add_(batch[1].mean(0).cpu() / 100)
        return shifted(model, batch, centre.tolist()[0])

    return loss, centre.tolist


def array_behind_a_tensor():
    table = np.zeros(50_000)

    def loss(model, batch):
        torch.from_numpy(table)[9] += 1
        np.add.at(table, [3], 1)
        return shifted(model, batch, float(table.sum()))

    return loss, lambda: float(table.sum())


class Stage(enum.Enum):
    EARLY, LATE = 1, 2


@dataclass
class Meter:
    rows: int = 0


def things_that_are_made_on_the_way():
    """Another criterion and function, a stage, a generator, meters, and two names for one list."""
    own = types.SimpleNamespace(criterion=nn.MSELoss(), squash=F.relu, stage=Stage.EARLY, rng=None, calls=0)
    own.meters, own.recent, own.log = collections.defaultdict(Meter), None, None

    def loss(model, batch):
        own.calls += 1
        if own.calls == 2:
            own.criterion, own.squash, own.stage, own.rng = nn.L1Loss(), F.gelu, Stage.LATE, random.Random(5)
            own.recent = own.log = []
        if own.rng:
            own.log.append(own.rng.random())
        own.meters[own.calls % 2].rows += len(batch[0])
        return own.criterion(own.squash(model(batch[0])), batch[1] + own.stage.value + sum(own.recent or ()))

    return loss, lambda: (own.recent, dict(own.meters))


def probe_with_its_own_optimizer():
    probe = nn.Parameter(torch.ones(2048))
    inner = torch.optim.Adam([probe], 0.1)

    def loss(model, batch):
        probe.grad = probe.detach() - batch[1].mean().cpu()
        inner.step()
        probe.grad = None
        return shifted(model, batch, probe[0].item())

    return loss, probe.tolist


def bank_in_a_queue():
    bank = queue.Queue()

    def loss(model, batch):
        oldest = bank.get() if bank.qsize() >= 3 else 0
        bank.put(batch[1].mean().item())
        return shifted(model, batch, oldest)

    return loss, lambda: list(bank.queue)


def namespace_with_a_logger():
    own = types.SimpleNamespace(log=logging.getLogger(__name__), other=None, warm=False, calls=0)

    def loss(model, batch):
        own.calls += 1
        if own.calls == 2:
            own.warm, own.other = True, logging.getLogger("other")
        return shifted(model, batch, own.calls * own.warm)

    return loss, lambda: (own.calls, own.warm, own.other.name)


def attribute_of_a_tensor():
    weight = torch.ones(4)
    weight.steps = 0

    def loss(model, batch):
        weight.steps += 1
        return shifted(model, batch, weight.steps)

    return loss, lambda: weight.steps


def view_made_on_the_way():
    table, own = torch.zeros(2, 4), types.SimpleNamespace(row=None)

    def loss(model, batch):
        own.row = table[1] if own.row is None else own.row
        own.row += batch[1].mean(0)
        return shifted(model, batch, table.sum(0))

    return loss, table.tolist


def gradient_for_the_next_call():
    held = torch.zeros(4, requires_grad=True)

    def loss(model, batch):
        shift = 0 if held.grad is None else held.grad
        held.grad = batch[1].mean(0)
        return shifted(model, batch, shift)

    return loss, lambda: held.grad.tolist()


LOSSES = {
    factory.__name__: factory
    for factory in (
        centre_in_a_module,
        counter_in_a_cell,
        globals_of_a_helper,
        attribute_of_a_python_module,
        class_attribute,
        slots_behind_a_bound_method,
        default_argument_of_a_partial,
        large_tensor_written_in_place,
        long_list_written_in_the_middle,
        long_full_deque,
        records_in_a_long_table,
        queue_of_new_objects,
        generators_in_a_closure,
        end_of_a_long_chain,
        written_through_data,
        array_behind_a_tensor,
        things_that_are_made_on_the_way,
        probe_with_its_own_optimizer,
        bank_in_a_queue,
        namespace_with_a_logger,
        attribute_of_a_tensor,
        view_made_on_the_way,
    )
} | {"small_array": functools.partial(array, 8), "large_array": functools.partial(array, 200_000)}


def regression(rows=64, count=4):
    return [(torch.randn(rows, 8), torch.randn(rows, 4) + step) for step in range(count)]


class RichState(Trainer):
    """Changes state of each kind that a checkpoint stores. The stored checkpoint "step-state" holds its names."""

    def on_fit_start(self):
        self.table, self.array, self.counts = torch.zeros(2, 4), np.zeros(3), collections.Counter()
        self.table.writes, self.long, self.pair, self.frozen, self.dropped = 0, [0] * 4097, (0, []), (), "for now"
        self.recent, self.seen, self.by_weight = collections.deque(maxlen=2), set(), {}
        self.stage, self.squash, self.rng, self.row = Stage.EARLY, F.relu, np.random.default_rng(1), None

    def compute_loss(self, batch):
        return shifted(self.model, batch, self.squash(self.table.sum(0)) + self.array.sum() + self.rng.random())

    def on_step_end(self):
        step = self.state.step
        if step == 2:
            self.stage, self.squash, self.row, self.day = Stage.LATE, F.gelu, self.table[1], datetime.date(2020, 1, 2)
            self.meters, self.generator = collections.defaultdict(Meter), torch.Generator().manual_seed(3)
            self.alias, self.again, self.criterion = self.recent, self.meters, nn.L1Loss(reduction="sum")
            del self.dropped
        if step >= 2:
            self.row += torch.rand(4, generator=self.generator)
            self.again[step % 2].rows += step
        self.table.writes += 1
        self.array[step % 3] += step
        self.long[step], self.frozen = step, (*self.frozen, step)
        self.pair[1].append(np.float32(step))
        self.counts["steps", step % 2] += 1
        self.recent.append(torch.full((2,), step))
        self.seen.add(step)
        self.by_weight[self.model.weight] = self.by_weight[id(self.model.bias)] = step

    def kept(self):
        tensors = [tensor.tolist() for tensor in (self.table, self.row, self.array, *self.alias)]
        by_weight = self.by_weight[self.model.weight], self.by_weight[id(self.model.bias)], len(self.by_weight)
        made = self.stage, self.squash, self.day, self.meters, self.criterion.reduction, hasattr(self, "dropped")
        return tensors, by_weight, made, self.table.writes, self.long, self.pair, self.frozen, self.counts, self.seen


def fit_with_rich_state(*callbacks, **fit):
    """What wrote that checkpoint, with steps=3."""
    model, rows = nn.Linear(8, 4), (torch.arange(6 * 4 * 8) % 7 / 7).view(6, 4, 8)
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.1)
    trainer = RichState(model, "1GB", optimizer="sgd", lr=0.1, callbacks=callbacks, device="cpu", quiet=True)
    trainer.fit([(each, each[:, :4]) for each in rows], **fit)
    return trainer
