"""Runs a chain of recorded operators a tile at a time, in the forward and in the backward pass."""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lean_trainer._core import _torch, rng
from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.guards import agree, repetition, sample_of
from lean_trainer._core.memory.host import dense_strides
from lean_trainer._core.memory.storages import storage_ids
from lean_trainer._core.tensors import full_dtype
from lean_trainer._step.lazy.axes import Axis, Rows, Shape, Tiles, count_of, tile_shape
from lean_trainer._step.lazy.chain import ALIGNMENT, Chain, Slot
from lean_trainer._step.lazy.cuts import reshapes
from lean_trainer._step.lazy.graph import Cut, Edge, Scope, Value, Version, contents_of
from lean_trainer._step.lazy.primitives import TiledLinear
from lean_trainer._step.setup import FP32_SUM_PASSES

#: Beyond so many tiles, 16-bit gradients are summed in fp32 however much memory that takes.
_MOST_16_BIT_SUMS = 64
_SAMPLED_TILES, _SAMPLES = 2, 64
CHANGED = "a tensor is changed in place after it has been used"


class _Step(NamedTuple):
    #: Takes the number of rows, and the arguments.
    run: Callable[..., Any]
    inputs: tuple[int, ...]
    #: The place of each result that is used, by its number.
    outputs: dict[int, int]
    grad: bool
    seed: int | None
    #: For a linear layer, which keeps its weight from tile to tile.
    linear: torch.dtype | None


class _Source(NamedTuple):
    place: int
    #: Which of the real tensors it is, or is a tile of.
    tensor: int
    axis: Axis | None
    positions: Tensor | None


class Program:
    """A chain, without its values: the backward pass keeps it, and gets the real tensors back from autograd."""

    def __init__(self, chain: Chain, scope: Scope, tensors: Mapping[Value, int]) -> None:
        self._strategy, self._sampled, self._checking = scope.strategy, scope.sampled, scope.checking
        self._length, self._rows = chain.length, chain.rows(scope.tile_bytes)
        self._tile_bytes, self._device = self._rows * chain.bytes_per_row(), chain.outputs[0].value.device
        for operation, axis in chain.random():
            operation.layout = axis, self._rows
        places = {slot: place for place, slot in enumerate((*chain.sources, *chain.computed))}
        positions = {path: _positions(path) for path in {slot.path for slot in chain.sources}}
        self._sources = [_Source(places[s], tensors[s.value], s.axis, positions[s.path]) for s in chain.sources]
        self._outputs = [(places[slot], slot.axis) for slot in chain.outputs if slot.axis]
        steps, firsts = dict[object, _Step](), dict[object, Slot]()
        for slot, (cut, inputs) in chain.computed.items():
            key = slot.value.operation, inputs
            step = steps.get(key) or _step(slot, cut, tuple(places[each] for each in inputs))
            firsts.setdefault(key, slot)
            step.outputs[slot.value.index] = places[slot]
            steps[key] = step._replace(grad=step.grad or slot.value.requires_grad)
        self._steps, kept = list(steps.values()), {place for place, _ in self._outputs}
        last_uses = {place: at for at, step in enumerate(self._steps) for place in step.inputs if place not in kept}
        self._freed: list[list[int]] = [[] for _ in self._steps]
        for place, at in last_uses.items():
            self._freed[at].append(place)
        self._random = any(step.seed is not None for step in self._steps)
        self._compiler = None if self._random else scope.compiler
        self._key = _key_of(chain, places) if self._compiler else None
        self._stretches = [(range(len(steps)), False)]
        if self._compiler:
            self._stretches = _stretches(list(firsts.values()), self._rows)
        self._samples: list[Tensor] = []
        self._versions: list[Version] = []
        self._contents: list[Tensor] = []

    def forward(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Fills the outputs."""
        written = [Tiles(output, axis) for output, (_, axis) in zip(outputs, self._outputs, strict=True)]
        layers = self._linear_layers(tensors, {})
        read, tiles = self._reader(tensors), self._tiles()
        with self._looping(tiles):
            for rows in tiles:
                results = self._run(read(rows), rows, layers)
                for output, result in zip(written, results, strict=True):
                    output.write(rows, result)
                if not rows.start and self._random and self._checking:
                    self._samples = sample_of(results, _SAMPLES)
                del results, result
        done = tiles[-1].stop
        while done < self._length:  # Plausible values for the tiles that a trial leaves out.
            count = min(done, self._length - done, self._rows * ALIGNMENT)
            for output in written:
                output.write(slice(done, done + count), output.read(slice(0, count)))
            done += count

    def watch(self, tensors: Sequence[Tensor]) -> None:
        """Hooks on saved tensors switch autograd's own check for writes off."""
        self._versions = list(map(Version, tensors))
        self._contents = [part for tensor in tensors for part in contents_of(tensor)] if self._checking else []

    def backward(self, tensors: Sequence[Tensor], needs: Sequence[bool], grads: Sequence[Any]) -> list[Tensor | None]:
        rewritten = self._contents and not agree(self._contents, [part for t in tensors for part in contents_of(t)])
        if rewritten or any(version.changed() for version in self._versions):
            raise Unsuitable(self._strategy, CHANGED)
        given = [(at, Tiles(grad, self._outputs[at][1])) for at, grad in enumerate(grads) if grad is not None]
        totals: dict[int, Tensor] = {}

        def total(at: int) -> Tensor:
            if at not in totals:
                totals[at] = torch.zeros_like(tensors[at], dtype=self._summing_dtype(at, tensors[at]))
            return totals[at]

        layers = self._linear_layers(tensors, {at: partial(total, at) for at, need in enumerate(needs) if need})
        read, tiles = self._reader([tensor.detach() for tensor in tensors]), self._tiles()
        sources = [source for source in self._sources if needs[source.tensor]]
        with self._looping(tiles):
            for rows in tiles:
                inputs = read(rows)
                leaves = [inputs[source.place].requires_grad_() for source in sources]
                with torch.enable_grad():
                    results = self._run(inputs, rows, layers)
                if not rows.start and self._samples and not agree(self._samples, sample_of(results, _SAMPLES)):
                    raise Unsuitable(self._strategy, "a tile's random draws cannot be repeated")
                pairs = [(results[at], grad.read(rows)) for at, grad in given if results[at].requires_grad]
                del results, inputs
                found = torch.autograd.grad([p[0] for p in pairs], leaves, [p[1] for p in pairs], allow_unused=True)
                del pairs, leaves
                for source, grad in zip(sources, found, strict=True):
                    if grad is not None:
                        _add(total(source.tensor), source, rows, grad)
                del found, grad
        del layers
        return [totals.pop(at).to(tensor.dtype) if at in totals else None for at, tensor in enumerate(tensors)]

    def _summing_dtype(self, at: int, tensor: Tensor) -> torch.dtype:
        """A large weight, such as a vocabulary's, would take more in fp32 than the tiles save."""
        count = ceil(self._length / self._rows)
        in_each_tile = any(source.tensor == at and source.axis is None for source in self._sources)
        affordable = 4 * tensor.numel() <= self._tile_bytes or count > _MOST_16_BIT_SUMS
        return full_dtype(tensor.dtype) if in_each_tile and count >= FP32_SUM_PASSES and affordable else tensor.dtype

    def _tiles(self) -> list[slice]:
        starts = range(0, max(1, self._length), self._rows)
        sampled = self._sampled and len(starts) > 2 * _SAMPLED_TILES
        return [slice(at, min(at + self._rows, self._length)) for at in starts[: _SAMPLED_TILES if sampled else None]]

    @contextmanager
    def _looping(self, tiles: list[slice]) -> Iterator[None]:
        generators = [rng.default_generator(self._device)] if self._random else []
        with repetition.of(self._length / tiles[-1].stop) if self._length else nullcontext(), rng.forked(generators):
            yield

    def _linear_layers(self, tensors: Sequence[Tensor], totals: Mapping[int, Any]) -> dict[int, TiledLinear]:
        """By the step's number. `totals` has a function for each gradient that is needed."""
        tensor_at = {source.place: source.tensor for source in self._sources}
        weights = {at: (tensor_at[step.inputs[1]], step.linear) for at, step in enumerate(self._steps) if step.linear}
        layers = {(at, dtype): TiledLinear(tensors[at], dtype, totals.get(at)) for at, dtype in set(weights.values())}
        return {number: layers[key] for number, key in weights.items()}

    def _reader(self, tensors: Sequence[Tensor]) -> Callable[[slice], dict[int, Tensor]]:
        whole = {source.place: tensors[source.tensor] for source in self._sources if source.axis is None}
        tiled = [(source, Tiles(tensors[source.tensor], source.axis)) for source in self._sources if source.axis]
        return lambda rows: whole | {s.place: tiles.read(_rows_of(s, rows)).detach() for s, tiles in tiled}

    def _run(self, values: dict[int, Any], rows: slice, layers: Mapping[int, TiledLinear]) -> list[Tensor]:
        for steps, is_fusible in self._stretches:
            if not (is_fusible and self._run_fused(steps, values, rows)):
                self._interpret(steps, values, rows, layers)
        return [values[place] for place, _ in self._outputs]

    def _run_fused(self, steps: range, values: dict[int, Any], rows: slice) -> bool:
        made = [place for at in steps for place in self._steps[at].outputs.values()]
        read = list(dict.fromkeys(place for at in steps for place in self._steps[at].inputs if place in values))
        freed = {place for at in steps for place in self._freed[at]}
        lasting = [place for place in made if place not in freed]

        def plain(*tensors: Tensor) -> list[Tensor]:
            self._interpret(steps, own := dict(zip(read, tensors, strict=True)), rows, {})
            return [own[place] for place in lasting]

        key, tensors = (self._key, steps, count_of(rows)), [values[place] for place in read]
        if results := self._compiler and self._compiler.run_tile(key, plain, tensors):
            values.update(zip(lasting, results, strict=True))
            for place in freed.intersection(read):
                del values[place]
        return bool(results)

    def _interpret(self, steps: range, values: dict[int, Any], rows: slice, layers: Mapping[int, TiledLinear]) -> None:
        count, differentiating = count_of(rows), torch.is_grad_enabled()
        for at in steps:
            step = self._steps[at]
            inputs = [values[place] for place in step.inputs]
            if differentiating and not step.grad:
                inputs = [tensor.detach() for tensor in inputs]
            if step.seed is not None:
                rng.default_generator(self._device).manual_seed(step.seed + rows.start)
            if at in layers:
                result = layers[at](inputs[0], inputs[1], inputs[2] if inputs[2:] else None)
            else:
                result = step.run(count, *inputs)
            for index, place in step.outputs.items():
                values[place] = result if isinstance(result, Tensor) else result[index]
            for place in self._freed[at]:
                del values[place]
            del inputs, result


def _stretches(slots: Sequence[Slot], rows: int) -> list[tuple[range, bool]]:
    """Runs of the steps that make these slots, and whether each is worth compiling.

    Compiled code would make a weight's gradient for each tile, so a layer stays outside if that exceeds its output.
    """

    def is_outside(at: int) -> bool:
        value, axis, _ = slots[at]
        if not (value.operation and value.operation.name == "linear" and axis):
            return False
        return value.operation.inputs[1].numel * axis.length > value.numel * rows

    runs = ((list(run), outside) for outside, run in groupby(range(len(slots)), is_outside))
    return [
        (range(run[0], run[-1] + 1), not outside and sum(slots[at].value.base is None for at in run) > 1)
        for run, outside in runs
    ]


def _step(slot: Slot, cut: Cut, inputs: tuple[int, ...]) -> _Step:
    operation, shape, axis = slot.value.operation, slot.value.shape, slot.axis
    assert operation is not None and axis is not None
    call, shapes = operation.without_values(), [edge and edge.shape for edge in cut.edges]

    def reshape(rows: int, tile: Tensor) -> Tensor:
        return tile.reshape(tile_shape(shape, axis, rows))

    def expand(rows: int, tile: Tensor) -> Tensor:
        return tile.expand(tile_shape(shape, axis, rows))

    def compute(_: int, *tiles: Tensor) -> Any:
        return call(*map(_shaped, tiles, shapes))

    run = reshape if cut.selects or reshapes(operation, shape) else expand if operation.name == "expand" else compute
    dtype = operation.named["dtype"] if operation.name == "linear" else None
    return _Step(run, inputs, {}, slot.value.requires_grad, operation.seed, dtype)


def _key_of(chain: Chain, places: Mapping[Slot, int]) -> Hashable:
    """Chains that agree in this run the same code on a tile."""
    steps = []
    for (value, axis, _), (cut, inputs) in chain.computed.items():
        wiring = tuple(places[each] for each in inputs), tuple(edge and edge.shape for edge in cut.edges)
        code = value.operation and value.operation.signature(), value.index, value.requires_grad
        steps.append((code, axis, cut.selects, wiring))
    return *steps, *(places[slot] for slot in chain.outputs)


def _shaped(tile: Tensor, shape: Shape | None) -> Tensor:
    return tile if shape is None else tile.reshape(shape)


def _positions(path: Sequence[Edge]) -> Tensor | None:
    found = None
    for edge in path:
        assert edge.positions is not None
        found = edge.positions() if found is None else edge.positions()[found]
    return found


def _rows_of(source: _Source, rows: slice) -> Rows:
    return rows if source.positions is None else source.positions[rows]


def _add(total: Tensor, source: _Source, rows: slice, grad: Tensor) -> None:
    if source.axis is None:
        total.add_(grad)
    else:
        Tiles(total, source.axis).add(_rows_of(source, rows), grad.to(total.dtype))


def run_tiled(chain: Chain, scope: Scope, changing: Container[int]) -> list[Tensor]:
    """The chain's outputs. It takes copies of the real tensors whose storages are `changing`."""
    values = list(dict.fromkeys(slot.value for slot in chain.sources))
    program = Program(chain, scope, {value: at for at, value in enumerate(values)})
    tensors, outputs = [value.real for value in values], [slot.value for slot in chain.outputs]
    if any(value.requires_grad for value in outputs):
        with torch.enable_grad():
            tensors = [
                t.clone() if t.is_inference() or any(k in changing for k in storage_ids(t)) else t for t in tensors
            ]
            program.watch(tensors)
            results = list(_Tiled.apply(program, outputs, *tensors))
    else:
        results = list(map(_allocate, outputs))
    # Only now, since a recomputed block stops as soon as it has saved its last tensor.
    with torch.no_grad():
        program.forward([tensor.detach() for tensor in tensors], [result.detach() for result in results])
    return results


def _allocate(value: Value) -> Tensor:
    """In the order of the value's strides, and without their gaps."""
    with _torch.unobserved():
        stride = dense_strides(value.on_meta())
    return torch.empty_strided(value.shape, stride, dtype=value.dtype, device=value.device)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, outputs: Sequence[Value], *tensors: Tensor) -> tuple[Tensor, ...]:
        results = tuple(map(_allocate, outputs))
        ctx.program = program
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(r for r, value in zip(results, outputs, strict=True) if not value.requires_grad))
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        tensors = ctx.saved_tensors
        with _torch.without_function_modes(), torch.autocast(tensors[0].device.type, enabled=False):
            return None, None, *ctx.program.backward(tensors, ctx.needs_input_grad[2:], grads)
