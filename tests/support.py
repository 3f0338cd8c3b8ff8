"""The plain loop that everything is judged against, small models, and a meter that shares no code with ours."""

import copy
import gc
import queue
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from internals import registered
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from lean_trainer import Trainer
from lean_trainer.callbacks import Callback

# The largest error in a run's weight changes, relative to the plain loop's changes.
TOLERANCE = {"exact": 2e-3, "standard": 0.08, "compressed": 0.12}
ALL_SAVERS = ("checkpointing", "microbatch", "chunked_loss", "step_in_backward", "offload_optimizer")


def seed(value=0):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def adamw(parameters):
    # A large eps keeps Adam from turning the rounding noise of a zero gradient into a full step.
    return torch.optim.AdamW(parameters, lr=1e-3, eps=1e-4)


def default_loss(model, batch):
    if isinstance(batch, dict):
        return model(**batch)["loss"]
    *inputs, target = batch
    output = model(*inputs)
    if target.is_floating_point():
        return F.mse_loss(output, target)
    return F.cross_entropy(output.flatten(0, -2), target.flatten())


def plain_loop(model, batches, loss=default_loss, optimizer=sgd, clip_norm=None, scheduler=None, epochs=1):
    seed(1)
    stepper = optimizer(list(model.parameters()))
    schedule = scheduler and scheduler(stepper)
    losses = []
    for _ in range(epochs):
        for batch in batches:
            value = loss(model, batch)
            value = value["loss"] if isinstance(value, dict) else value
            value.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            stepper.step()
            stepper.zero_grad()
            if schedule:
                schedule.step()
            losses.append(value.item())
            del value
    return losses


def peak_of(work, model):
    """The CPU allocator's own record of `work`, plus the model that was there before."""
    tensors = [*model.parameters(), *model.buffers()]
    # The profiler counts a block as freed only if it saw it allocated, be it in an earlier recording.
    gc.collect()
    originals = [tensor.data for tensor in tensors]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original.clone()
        result = work()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(np.cumsum(sizes).max()), result


def plain_peak(model, batches, **options):
    model = copy.deepcopy(model)
    return peak_of(lambda: plain_loop(model, batches[:2], **options), model)[0]


def with_loss(loss):
    class WithLoss(Trainer):
        def compute_loss(self, batch):
            return loss(self.model, batch)

    return WithLoss


def drift(model, reference, start):
    """How far the model is from the reference, as a share of how far the reference moved."""
    error = moved = 0.0
    for ours, theirs, before in zip(model.parameters(), reference.parameters(), start.parameters(), strict=True):
        ours, theirs, before = (tensor.detach().cpu() * 1.0 for tensor in (ours, theirs, before))
        error += (ours - theirs).norm().item() ** 2
        moved += (theirs - before).norm().item() ** 2
    assert moved > 0, "the reference did not train"
    return (error / moved) ** 0.5


@dataclass
class Comparison:
    result: object
    trainer: Trainer
    reference: nn.Module
    plain_bytes: int

    @property
    def names(self):
        return {strategy.name for strategy in self.result.plan.strategies}

    @property
    def share(self):
        return self.result.peak_bytes / self.plain_bytes


def compare(
    model,
    batches,
    *,
    share=None,
    loss=None,
    optimizer=sgd,
    clip_norm=None,
    tolerance=None,
    trainer_class=None,
    **options,
):
    """Trains a copy in a plain loop and another under `share` of that loop's peak, and checks that they agree."""
    plain = {"loss": loss or default_loss, "optimizer": optimizer, "clip_norm": clip_norm}
    plain_bytes = plain_peak(model, batches, **plain)
    reference, ours = copy.deepcopy(model), copy.deepcopy(model)
    losses = plain_loop(reference, batches, **plain)
    options.setdefault("fidelity", "exact")
    budget = share and int(share * plain_bytes)
    kind = trainer_class or (with_loss(loss) if loss else Trainer)
    trainer = kind(ours, budget, optimizer=optimizer, clip_norm=clip_norm, device="cpu", **options)
    seed(1)
    result = trainer.fit(batches)
    tolerance = tolerance or TOLERANCE[result.plan.fidelity]
    assert drift(ours, reference, model) <= tolerance
    np.testing.assert_allclose(result.losses, losses, rtol=tolerance, atol=1e-6)
    torch.testing.assert_close(
        dict(ours.named_buffers()), dict(reference.named_buffers()), rtol=tolerance, atol=tolerance
    )
    assert result.peak_bytes <= trainer.budget
    assert_untouched(ours, reference)
    return Comparison(result, trainer, reference, plain_bytes)


def moved(batch, device):
    return {k: v.to(device) for k, v in batch.items()} if isinstance(batch, dict) else [t.to(device) for t in batch]


def reference_on(device, model, batches, loss=default_loss, **options):
    reference = copy.deepcopy(model).to(device)
    plain_loop(reference, batches, loss=lambda m, batch: loss(m, moved(batch, device)), **options)
    return reference.cpu()


def in_force(result):
    return {strategy.name for strategy in result.plan.strategies if not strategy.is_noop}


def compare_on(
    device, model, batches, strategies, *, loss=None, optimizer=adamw, clip_norm=None, tolerance=None, **options
):
    """Trains with these strategies and no others, and checks the weights and buffers against the plain loop's."""
    reference = reference_on(device, model, batches, loss or default_loss, optimizer=optimizer, clip_norm=clip_norm)
    ours, names = copy.deepcopy(model), {getattr(strategy, "name", strategy) for strategy in strategies}
    options |= {
        "optimizer": optimizer,
        "clip_norm": clip_norm,
        "strategies": strategies,
        "exclude": registered.keys() - names,
    }
    trainer = (with_loss(loss) if loss else Trainer)(ours, **options)
    seed(1)
    result = trainer.fit(batches)
    tolerance = tolerance or TOLERANCE[result.plan.fidelity]
    assert drift(ours, reference, model) <= tolerance
    buffers = (dict(m.named_buffers()) for m in (ours, reference))
    torch.testing.assert_close(*buffers, rtol=tolerance, atol=tolerance, check_device=False)
    assert_untouched(ours, reference)
    return result


def assert_untouched(model, reference=None):
    """Some models put hooks on themselves, in a plain loop too."""
    assert not any("forward" in vars(module) for module in model.modules())
    hooks = [sum(len(module._forward_hooks) for module in m.modules()) for m in (model, reference or nn.Module())]
    assert hooks[0] == hooks[1]
    for parameter in model.parameters():
        assert parameter.grad is None
        assert not parameter._post_accumulate_grad_hooks


def assert_same_bits(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0, check_device=False)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Residual(nn.Module):
    def __init__(self, width, middle=None):
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.middle = middle or nn.Identity()
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + 0.5 * self.down(F.gelu(self.middle(self.up(x))))


def tower(depth=8, width=16, outputs=4, block=Residual):
    return nn.Sequential(nn.Linear(8, width), *(block(width) for _ in range(depth)), nn.Linear(width, outputs))


def flat(width=128, depth=6):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))


def classes(rows=256, count=3):
    return [(torch.randn(rows, 8), torch.randint(4, (rows,))) for _ in range(count)]


def values(rows=4, width=128, count=3):
    return [(torch.randn(rows, width), torch.randn(rows, width)) for _ in range(count)]


class Language(nn.Module):
    def __init__(self, vocabulary=512, width=16, depth=2, finish=None, **loss_options):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Residual(width) for _ in range(depth))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.finish, self.loss_options = finish, loss_options

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.head(hidden)
        logits = self.finish(logits) if self.finish else logits
        shifted = logits[:, :-1].float().reshape(-1, logits.size(-1))
        return {"loss": F.cross_entropy(shifted, labels[:, 1:].reshape(-1), **self.loss_options)}


def tokens(rows=16, length=24, vocabulary=512, count=3):
    batches = [torch.randint(vocabulary, (rows, length)) for _ in range(count)]
    return [{"input_ids": ids, "labels": ids.clone()} for ids in batches]


class FourBit(nn.Linear):
    """Two weights a byte, with scales that are neither parameter nor buffer."""

    def __init__(self, width):
        super().__init__(width, width)
        scales = self.weight.detach().abs().amax(1, keepdim=True) / 7
        levels = (self.weight.detach() / scales).round().add(8).to(torch.uint8)
        self.weight = nn.Parameter(levels[:, ::2] * 16 + levels[:, 1::2], requires_grad=False)
        self.state = SimpleNamespace(scales=scales)

    def forward(self, x):
        assert (self.weight.dtype, self.state.scales.dtype) == (torch.uint8, torch.float32)
        levels = torch.stack([self.weight // 16, self.weight % 16], dim=-1).flatten(1)
        return F.linear(x, ((levels.float() - 8) * self.state.scales).to(x.dtype), self.bias.to(x.dtype))


class Fault(Callback, TorchDispatchMode):
    """Runs out of memory once: at the given call of `strike`, counted from the start of the given step.

    As a context it strikes at each operator that allocates. A dispatch mode is no state of the step, so no retry
    winds it back.
    """

    def __init__(self, step, call):
        super().__init__()
        self.step, self.call = step, call
        self.remaining, self.struck = None, False

    def on_step_end(self, trainer):
        if trainer.state.step == self.step:
            self.remaining = self.call

    def strike(self):
        if self.remaining is not None and not self.struck:
            self.remaining -= 1
            if not self.remaining:
                self.struck = True
                raise torch.OutOfMemoryError("injected")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and not op._schema.is_mutable and op.namespace == "aten":
            self.strike()
        return op(*args, **(kwargs or {}))


class Outside:
    """A list that the trainer can neither see nor put back, for counting how often it really runs something."""

    def __init__(self):
        self._items = queue.SimpleQueue()

    def append(self, item):
        self._items.put(item)

    def __len__(self):
        return self._items.qsize()

    def take(self):
        return [self._items.get() for _ in range(len(self))]
