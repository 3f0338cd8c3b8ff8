"""Measures an optimizer by stepping a copy of it on miniatures of the parameters."""

import itertools
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch_optimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from lean_trainer import _kernels, _torch
from lean_trainer._memory.host import dense_strides
from lean_trainer._memory.storages import tensors_in
from lean_trainer._optim import packing
from lean_trainer._optim.closures import ClosureUse, closure_use
from lean_trainer._optim.groups import departs_from_adam, layers, parameters_of, step_additions
from lean_trainer._optim.masters import full_dtype
from lean_trainer._optim.miniature import Miniature, Recorder
from lean_trainer._optim.team import Team
from lean_trainer._reach.snapshot import Snapshot


@dataclass(frozen=True)
class Footprint:
    """What an optimizer needs for one parameter, in bytes."""

    state: int
    #: The part of the state that has the parameter's shape, and so can be sliced and streamed.
    movable: int
    temporary: int
    #: How many of those tensors can be kept in 8 bits.
    packable: int = 0
    #: In one call for many parameters: what of `temporary` lasts while all the others are stepped, what else lasts
    #: into the next one's turn, and what of that may last into any later one's.
    lasting: int = 0
    lingering: int = 0
    lingering_on: int = 0


@dataclass
class OptimizerFacts:
    #: In the optimizer's order.
    footprints: dict[Tensor, Footprint] = field(default_factory=dict)
    #: Stepping the parameters one at a time gives the same result as stepping them together.
    separable: bool = False
    #: So does stepping slices of a parameter.
    elementwise: bool = False
    #: The temporaries of all parameters in one call exist at once.
    batched: bool = True
    #: The parameters whose sparse gradients it takes as they are. Any other is made dense.
    sparse: Collection[Tensor] = ()
    closure: ClosureUse = ClosureUse.NONE
    needs_graph: bool = False
    #: Operators launched for each parameter, and bytes moved for each of its elements.
    launches: float = 8.0
    traffic: float = 60.0
    #: Why the measurement failed, if it did. The figures are then Adam's.
    failure: Exception | None = None
    plain_adam: bool = False
    #: Whether `step` had hooks, and a wrapper, when it was measured.
    additions: tuple[bool, bool] = (False, False)

    @property
    def needs_closure(self) -> bool:
        return self.closure not in (ClosureUse.NONE, ClosureUse.UNCALLED)

    @property
    def may_call_closure(self) -> bool:
        """A wrapper of `step` need not pass a closure on, so one that has not been called is not offered to it."""
        _, wrapped = self.additions
        return self.closure is ClosureUse.UNCALLED and not wrapped

    def has_kernel(self, device: torch.device) -> bool:
        return self.plain_adam and self.elementwise and _kernels.usable(device)


def measure(optimizer: Optimizer, device: torch.device, sparse: Collection[Tensor]) -> OptimizerFacts:
    if isinstance(optimizer, Team):
        return _measure_team(optimizer, device, sparse)
    facts = OptimizerFacts(
        sparse=sparse,
        needs_graph=isinstance(optimizer, torch_optimizer.Adahessian),
        plain_adam=_is_plain_adam(optimizer),
        additions=_torch.step_additions(optimizer),
    )
    foreign = not type(optimizer).__module__.startswith(("torch.", "lean_trainer."))
    steps = 7 if foreign else 2  # Outside torch, state may come in a later step.
    with warnings.catch_warnings(), Snapshot((), device).revisited():
        warnings.simplefilter("ignore")
        if not (facts.plain_adam or facts.needs_graph):
            facts.closure = closure_use(optimizer, device, steps)
        history = optimizer.param_groups[0].get("history_size", 0)
        for parameter in parameters_of(optimizer):
            size = parameter.numel() * full_dtype(parameter.dtype).itemsize
            temporary = (4 if facts.needs_closure else 1) * size
            facts.footprints[parameter] = Footprint((2 * history + 2) * size, 0, temporary, lasting=temporary)
        if facts.needs_closure and history:  # A line search keeps a history that no short probe would fill.
            return facts

        def attempt(measurement: Callable[[Callable[[], Miniature]], None]) -> None:
            # Adagrad makes its state in its constructor, so a miniature may need to keep it.
            for with_sparse, keep_state in itertools.product((sparse, ()) if sparse else ((),), (False, True)):
                try:
                    measurement(partial(Miniature, optimizer, device, with_sparse, keep_state, facts.needs_graph))
                except Exception as error:
                    facts.failure = error.with_traceback(None)
                else:
                    facts.sparse, facts.failure = with_sparse, None
                    return

        if not facts.needs_closure:
            attempt(partial(_measure_apart, facts, steps, foreign))
        if not (facts.separable or facts.needs_graph):
            measured = not (facts.needs_closure or facts.failure)
            attempt(partial(_measure_whole, facts, steps))
            facts.failure = None if measured else facts.failure
    return facts


def _measure_team(team: Team, device: torch.device, sparse: Collection[Tensor]) -> OptimizerFacts:
    each = {name: measure(member, device, sparse) for name, member in team.members.items()}
    for name, facts in each.items():
        if facts.needs_closure or facts.needs_graph:
            raise ValueError(
                f"{name!r} is a {type(team.members[name]).__name__}, which runs passes of its own and so cannot be one "
                "of several optimizers. Choose another."
            )
    found = each.values()
    return OptimizerFacts(
        footprints={parameter: size for facts in found for parameter, size in facts.footprints.items()},
        separable=all(facts.separable for facts in found),
        elementwise=all(facts.elementwise for facts in found),
        batched=any(facts.batched for facts in found),
        sparse={parameter for facts in found for parameter in facts.sparse if parameter in facts.footprints},
        launches=max(facts.launches for facts in found),
        traffic=max(facts.traffic for facts in found),
        plain_adam=all(facts.plain_adam for facts in found),
        additions=step_additions(team),
    )


def _is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether the update is Adam's or AdamW's formula and nothing else, on dense fp32 or 16-bit weights."""
    return (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and not any(_torch.step_additions(optimizer))
        and not departs_from_adam(optimizer)
        and all(
            type(p) is nn.Parameter and full_dtype(p.dtype) is torch.float32 and p.stride() == dense_strides(p)
            for p in parameters_of(optimizer)
            if p.requires_grad
        )
    )


def _measure_apart(facts: OptimizerFacts, steps: int, foreign: bool, miniature: Callable[[], Miniature]) -> None:
    """Steps each parameter by itself, and then all together, to see whether that makes a difference."""
    apart = miniature()
    before = apart.counters()
    footprints: dict[Tensor, Footprint] = {}
    recorders = []
    for small, real in apart.real.items():
        recorder = Recorder(real[0].shape)
        for step in range(steps):
            apart.step([small], step, recorder)
        state = [t for layer in layers(apart.optimizer) for t in tensors_in(layer.state.get(small, {}))]
        movable = [t for t in apart.optimizer.state.get(small, {}).values() if is_movable(t, small)]
        in_all, to_move = (sum(recorder.scaled(t.numel()) * t.element_size() for t in ts) for ts in (state, movable))
        spare = foreign * recorder.scaled(small.nbytes)  # Outside torch, temporaries may depend on the data.
        temporary = recorder.peak - recorder.live + spare
        averages = sum(is_movable(apart.optimizer.state.get(small, {}).get(key), small) for key in packing.SIGNED)
        for parameter in real:
            fits = small.dtype is torch.float32 and parameter.is_contiguous() and parameter.numel() >= packing.SMALLEST
            footprints[parameter] = Footprint(in_all, to_move, temporary, averages * fits, lasting=temporary)
        recorder.reduces |= any(t.numel() > 1 for t in state if not any(t is known for known in movable))
        recorders.append(recorder)
    stepped_apart = [small.detach() for small in apart.real]
    has_counters = apart.counters() != before
    del apart, state, movable

    together = miniature()
    for step in range(steps):
        together.step(list(together.real), step, Recorder(()))
    same = all(map(torch.allclose, stepped_apart, together.real))
    hooked, _ = facts.additions
    facts.footprints |= footprints
    facts.separable = same and not (has_counters or hooked or facts.needs_graph)
    facts.elementwise = facts.separable and not any(recorder.reduces for recorder in recorders)
    facts.batched = not facts.separable or any(recorder.batched for recorder in recorders)
    facts.launches = sum(recorder.launches for recorder in recorders) / (steps * len(recorders))
    facts.traffic = sum(r.traffic for r in recorders) / (steps * max(1, sum(p.numel() for p in together.real)))


def _measure_whole(facts: OptimizerFacts, steps: int, miniature: Callable[[], Miniature]) -> None:
    """For an optimizer that steps all parameters in one call.

    Runs on one, two and three parameters of a shape show which temporaries add up, and which come one after another.
    """
    footprints: dict[Tensor, Footprint] = {}
    measured: dict[object, Footprint] = {}

    def run(position: int, count: int, *, spaced: bool = False) -> tuple[int, int]:
        copied = miniature()
        small, real = list(copied.real.items())[position]
        chosen, recorder = copied.repeat(small, count, spaced=spaced), Recorder(real[0].shape)
        state = [t for layer in layers(copied.optimizer) for t in tensors_in(layer.state.get(small, {}))]
        given = sum(recorder.scaled(t.numel()) * t.element_size() for t in state)
        del state
        for step in range(steps):
            copied.step_whole(chosen, step, recorder, closure=facts.needs_closure)
        size = recorder.scaled(small.numel()) * small.element_size()
        grads = count * size * (not copied.is_sparse(small))
        # What has taken the place of a weight's own memory is no state. It is there beside the old while a step lasts.
        rebound = size * count * recorder.has_made(small)
        return given + (recorder.live - rebound) // count, max(0, recorder.peak - recorder.live - grads)

    for position, (kind, real) in enumerate(_kinds(miniature())):
        if kind not in measured:
            (state, one), (_, two), (_, three) = (run(position, count) for count in (1, 2, 3))
            lasting = max(0, three - two)
            lingering = lingering_on = max(0, two - one - lasting)
            if lingering:
                with suppress(Exception):  # It may not take a vector.
                    lingering_on = min(lingering, max(0, run(position, 2, spaced=True)[1] - one - lasting))
            measured[kind] = Footprint(state, 0, max(one, lasting), 0, lasting, lingering, lingering_on)
        footprints |= dict.fromkeys(real, measured[kind])
    facts.footprints |= footprints


def _kinds(miniature: Miniature) -> list[tuple[object, list[Tensor]]]:
    """The real parameters of each stand-in, with all that their footprint depends on."""
    groups = {p: index for index, group in enumerate(miniature.optimizer.param_groups) for p in group["params"]}
    return [
        ((groups[small], real[0].shape, small.dtype, miniature.is_sparse(small)), real)
        for small, real in miniature.real.items()
    ]


def is_movable(value: Any, parameter: Tensor) -> bool:
    dense = isinstance(value, Tensor) and value.layout is torch.strided
    return dense and parameter.ndim > 0 and value.shape == parameter.shape
