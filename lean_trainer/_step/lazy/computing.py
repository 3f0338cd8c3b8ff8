"""Turns lazy values into real tensors: decides which are computed together, and along which axis."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.guards import known_row_wise, row_observer
from lean_trainer._step.lazy.axes import Axis
from lean_trainer._step.lazy.chain import Chain
from lean_trainer._step.lazy.graph import Operation, Value, Version, upstream
from lean_trainer._step.lazy.program import CHANGED, run_tiled
from lean_trainer._step.lazy.rules import HEAVY


def compute(values: Iterable[Value], *, as_views: bool = False, changing: Container[int] = ()) -> None:
    """A small view is computed without its base, unless `as_views`. The storages `changing` are about to be written."""
    views, groups = list[Value](), dict[object, dict[Value, None]]()
    for value in values:
        while (base := value.base) and (as_views or _is_view_of_real(value) or 2 * value.numel > base.numel):
            views.append(value)
            value = base
        if value.operation:
            key = value.scope, value.operation.hooks, _finest_first(value)[0].length
            groups.setdefault(key, {})[value] = None
    for group in groups.values():
        while pending := [value for value in group if value.operation]:
            if first := _first_to_keep(pending):
                compute([first], changing=changing)
            elif of_real := [value for value in pending if _is_view_of_real(value)]:
                compute(of_real)
            else:
                _compute_together(pending, changing)
    for view in upstream(views):
        if view.operation and view in views:
            _replay(view)


def run(operation: Operation, results: Sequence[Value]) -> None:
    """For an operation that cannot be tiled."""
    compute(operation.inputs)
    with _as_recorded(operation):
        found = operation(*(value.real for value in operation.inputs))
    for result in results:
        result.resolve(found if isinstance(found, Tensor) else found[result.index])


def _is_view_of_real(value: Value) -> bool:
    while value.base:
        value = value.base
    return value.operation is None


def _finest_first(value: Value) -> list[Axis]:
    return sorted(value.cuts, key=lambda axis: (value.cuts[axis].widest_bytes, -axis.length))


def _compute_together(values: list[Value], changing: Container[int]) -> None:
    scope, first, before = values[0].scope, values[0].operation, upstream(values)
    assert scope is not None and first is not None
    if any(map(Value.has_changed, before)):
        raise scope.refusal(CHANGED, frozenset().union(*(value.seeds for value in values)))
    pending = [value for value in before if value.operation]
    inner = [value for value in pending if value.base is None and value not in values]
    has_drawn = any(value.operation and value.operation.layout for value in pending)
    if not (has_drawn or any(value.nbytes for value in inner)):  # Tiles would save nothing.
        for value in pending:
            _replay(value)
        return
    with _as_recorded(first), known_row_wise.set():
        chain = _chain(values)
        results = run_tiled(chain, scope, changing)
    scope.has_tiled = True
    for slot in chain.computed:
        slot.value.bypassed = True
    for slot, result in zip(chain.outputs, results, strict=True):
        slot.value.bypassed = False
        _resolve(slot.value, result, shares=False)


def _chain(values: list[Value]) -> Chain:
    """Along the finest axes, unless a random operator has already run along another."""
    for first in _finest_first(values[0]):
        axes = {v: next((axis for axis in _finest_first(v) if axis.length == first.length), None) for v in values}
        outputs = {value: axis for value, axis in (axes | {values[0]: first}).items() if axis}
        if len(outputs) == len(values) and (chain := Chain(outputs)).repeats_draws():
            return chain
    assert values[0].scope is not None
    raise values[0].scope.refusal("a random operator's result is needed in tiles of two shapes")


def _first_to_keep(values: list[Value]) -> Value | None:
    """The earliest step on the way to these values that must become a tensor of the graph, or is worth it.

    One that the user's code still holds is worth it if it takes little memory, and would take long to compute again.
    """
    operations = {value: value.operation for value in upstream(values) if value.operation}
    steps = {step for operation in operations.values() for step in operation.inputs}
    size, heavy = sum(value.nbytes for value in values), set[Value]()
    for value, operation in operations.items():
        if operation.name in HEAVY or not heavy.isdisjoint(operation.inputs):
            heavy.add(value)
        is_small = value.nbytes <= 2 * size or (
            value.is_narrow() and value.scope and 4 * value.nbytes <= value.scope.tile_bytes
        )
        if value in steps and (
            value in values or (value in heavy and value.aliases.handles and not value.base and is_small)
        ):
            return value
    return None


def _replay(value: Value) -> None:
    assert value.operation is not None
    with _as_recorded(value.operation), known_row_wise.set():
        found = value.operation(*(each.real for each in value.operation.inputs))
    _resolve(value, found if isinstance(found, Tensor) else found[value.index], shares=value.base is not None)


def _resolve(value: Value, tensor: Tensor, *, shares: bool) -> None:
    """`shares` says that it is a view of a real tensor."""
    scope, aliases = value.scope, value.aliases
    assert scope is not None
    if not shares:
        if value.base and len(aliases.handles) > 1:
            scope.copied.append(aliases)
        aliases.versions.append(Version(tensor))
        scope.largest |= {seed: max(value.numel, scope.largest.get(seed, 0)) for seed in value.seeds}
        if value.shadow is not None and (observer := row_observer()):
            observer.stand_in(value.shadow, tensor)
    value.resolve(tensor)


@contextmanager
def _as_recorded(operation: Operation) -> Iterator[None]:
    """Autocast's casts have been recorded too."""
    with ExitStack() as stack:
        stack.enter_context(_torch.without_function_modes())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(operation.grad))
        stack.enter_context(torch.autocast(operation.inputs[0].device.type, enabled=False))
        if operation.hooks != _torch.saved_tensor_hooks():
            hooks = operation.hooks or (Tensor.detach, lambda tensor: tensor)
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
        yield
