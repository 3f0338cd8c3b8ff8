"""`compile` and `cuda_graph`. Both work on regions: the modules that repeat, so that one compilation serves many."""

import functools
import logging
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lean_trainer._core import _torch, kernels
from lean_trainer._core.errors import GraphChanged, Unsuitable, summary
from lean_trainer._core.guards import is_repeatable_attention
from lean_trainer._core.memory import link
from lean_trainer._core.memory.storages import tensors_in
from lean_trainer._core.patching import Switch, patched
from lean_trainer._planner.costs.cost import PlanCost
from lean_trainer._planner.costs.profiled_step import ProfiledStep
from lean_trainer._planner.costs.trace import Call, Trace
from lean_trainer._planner.strategy import PlanSituation, SpeedStrategy, Strategy
from lean_trainer._step.setup import StepSetup
from lean_trainer.strategies.compilation.changing_state import ChangingState, ReadsChangingState
from lean_trainer.strategies.compilation.graph_runner import NAME, CudaGraphRunner, is_capturable

#: Starting the compiler, compiling one kind of region, and capturing one.
_START_SECONDS, _COMPILE_SECONDS, _CAPTURE_SECONDS = 8.0, 10.0, 2.0
#: A host that spends less of a step than this on launches does not hold the GPU up.
_BUSY_HOST = 0.35
#: A module with fewer operators, or a single layer with fewer than the square, has nothing to fuse.
#: And more kinds than this take too long to compile.
_FEWEST_OPERATORS, _MOST_KINDS = 3, 24
#: A tile's code is compiled for each shape. Beyond so many, new ones run as they are.
#: The first step and a short last batch bring new shapes. If more steps do, none is compiled.
_MOST_TILE_KINDS, _MOST_TILE_STEPS = 32, 2
#: A module that occurs once, such as a convolutional stem, is worth compiling with this share of a pass's traffic.
_LONE_SHARE = 0.06
# Benchmarking kernels, or padded copies of matrices, would take memory that no plan has foreseen.
_OPTIONS = {"triton.autotune_pointwise": False, "shape_padding": False}
#: For each region that is running. Compiled code outlives a plan, and finds its runner and its compiler here.
_running: list[tuple[CudaGraphRunner | None, "Compiler"]] = []
_compilations: list[str] = []


class _TracingStrategy(SpeedStrategy):
    """Runs regions behind `torch.compile`'s guards, which notice whatever changes in the Python around them."""

    _inner_recompute = True

    def obstacle(self, situation: PlanSituation) -> str:
        return "compiled code cannot be differentiated twice" if situation.double_backward else ""

    def profiled_as(self) -> Strategy | None:
        return None

    def amended_for(self, error: Exception, *, required: bool) -> Strategy | None:
        if isinstance(error, _InnerRecomputeFailed) and self._inner_recompute:
            return self.with_settings(_inner_recompute=False)
        return super().amended_for(error, required=required)

    def _count_kinds(self, profiled: ProfiledStep) -> int:
        _with_regions(profiled, self.name)
        return len(set(profiled.job.facts.compilation.regions.values()))


class Compile(_TracingStrategy):
    """Fused kernels take less time and save fewer tensors. Blocks of one kind share one compilation."""

    name = "compile"
    order = 25
    _without_grad = _recomputing = True

    def amended_for(self, error: Exception, *, required: bool) -> Strategy | None:
        if isinstance(error, _FailedWithoutGrad) and self._without_grad:
            return self.with_settings(_without_grad=False)
        if "inplace operation" in str(error) and self._recomputing:  # As when a block's input gets its result added.
            return self.with_settings(_recomputing=False)
        return super().amended_for(error, required=required)

    def obstacle(self, situation: PlanSituation) -> str:
        missing = "" if kernels.has_compiler(situation.device) else "no compiler is installed"
        return super().obstacle(situation) or missing

    def _effect(self) -> str:
        text = "fuses the kernels of the blocks" + "; not of those under no_grad" * (not self._without_grad)
        text += "; saves each product's input" * (not self._recomputing)
        return text + "; recomputes them from outside" * (not self._inner_recompute)

    def setup_seconds(self, profiled: ProfiledStep) -> float:
        if profiled.job.facts.compilation.compiled:
            return super().setup_seconds(profiled)
        return _START_SECONDS + _COMPILE_SECONDS * self._count_kinds(profiled)

    def derive_profile(self, profiled: ProfiledStep) -> ProfiledStep:
        return profiled if self.is_noop else _with_regions(profiled, self.name).fused()

    def _install(self, setup: StepSetup, stack: ExitStack) -> None:
        compiler = _install_compiler(setup, stack, inner_recompute=self._inner_recompute)
        compiler.fuses, compiler.without_grad, compiler.recomputing = True, self._without_grad, self._recomputing


class CudaGraph(_TracingStrategy):
    """Replays blocks as CUDA graphs. The code between them, the loss and the update still run in Python."""

    name = NAME
    order = 26
    needs_static_graph = True
    conflicts = {
        "offload_activations": "a graph keeps its own saved tensors",
        "offload_weights": "a graph reads each weight from a fixed address",
    }

    def obstacle(self, situation: PlanSituation) -> str:
        if not link.is_accelerator(situation.device):
            return "there is no GPU"
        if situation.device.type == "cuda" and torch.cuda.get_allocator_backend() != "native":
            return "only torch's own allocator keeps a graph's memory between its replays"
        if situation.state.weights.shards.shapes:
            return "a graph reads each weight from a fixed address, and a gathered weight has none"
        if situation.has_phases:
            return "several optimizers take turns"
        return "the batches vary in shape" if situation.facts.uneven else super().obstacle(situation)

    def could_help(self, cost: PlanCost) -> bool:
        return cost.times().host * cost.passes() > _BUSY_HOST * cost.seconds()

    def _effect(self) -> str:
        return "replays the blocks as CUDA graphs" + "; not those that are recomputed" * (not self._inner_recompute)

    def setup_seconds(self, profiled: ProfiledStep) -> float:
        return super().setup_seconds(profiled) + _CAPTURE_SECONDS * self._count_kinds(profiled)

    def derive_profile(self, profiled: ProfiledStep) -> ProfiledStep:
        return profiled if self.is_noop else _with_regions(profiled, self.name).replayed()

    def _install(self, setup: StepSetup, stack: ExitStack) -> None:
        if link.is_accelerator(setup.device):
            compiler = _install_compiler(setup, stack, inner_recompute=self._inner_recompute)
            compiler.graph_runner = stack.enter_context(closing(CudaGraphRunner(setup.model, setup.device)))
            setup.forward_contexts.append(compiler.graph_runner.forward_pass)


def _with_regions(profiled: ProfiledStep, strategy: str) -> ProfiledStep:
    """The profile with its regions marked. They are also noted in the cache that the real steps read."""
    if profiled.regions:
        return profiled
    trace, cache = profiled.profile.trace, profiled.job.facts.compilation
    calls = list(_calls(trace.root))
    kinds = {id(call): _kind(call, trace) for call in calls}
    counts = Counter(kinds.values())

    def usable(call: Call, fewest: int) -> bool:
        """A loss is not compiled, since its autograd graph tells what it is a mean over."""
        work = sum(op.kind is not None for op in trace.ops[call.start : call.end])
        enough = work >= fewest * (1 if call.children else fewest)
        return enough and not any(c.lazy or c.tiled or c.scalar or c.name in trace.rerun for c in _calls(call))

    def repeated(parent: Call) -> Iterator[Call]:
        """A sibling of the same class comes along: the first block of a stage often differs."""
        classes = {type(c.module) for c in parent.children if counts[kinds[id(c)]] > 1 and c.children}
        for child in parent.children:
            alike = counts[kinds[id(child)]] > 1 or (type(child.module) in classes and child.children)
            yield from [child] if alike and usable(child, _FEWEST_OPERATORS) else repeated(child)

    def largest(calls: list[Call], fewest: int) -> Iterator[Call]:
        for call in calls:
            yield from [call] if usable(call, fewest) else largest(call.children, fewest)

    def traffic(call: Call) -> int:
        return sum(op.scaled_bytes for op in trace.ops[call.start : call.end])

    def lone(parent: Call, taken: set[int]) -> Iterator[Call]:
        for child in parent.children:
            if id(child) not in taken and traffic(child) >= worth_alone:
                free = not any(id(call) in taken for call in _calls(child))
                yield from [child] if free and usable(child, _FEWEST_OPERATORS) else lone(child, taken)

    found, worth_alone = list(repeated(trace.root)), _LONE_SHARE * traffic(trace.root)
    if 2 * sum(call.end - call.start for call in found) < trace.root.end:
        top = [trace.root] if trace.root_is_called else trace.root.children
        found = list(largest(top, _FEWEST_OPERATORS)) or list(largest(top, 1))
    else:
        found += list(lone(trace.root, set(map(id, found))))
    common = {kind for kind, _ in Counter(kinds[id(call)] for call in found).most_common(_MOST_KINDS)}
    regions = {call.name: kinds[id(call)] for call in found if kinds[id(call)] in common}
    if not (regions or (trace.tiled and strategy == Compile.name)):
        raise Unsuitable(strategy, "no module does enough work of its own")
    if _grouping(regions) != _grouping(cache.regions):  # Compiled code is found by its kind.
        cache.regions = regions
    frozen = Counter(call.name for call in calls if call.without_grad)
    cache.without_grad = frozenset(name for name in regions if frozen[name] == 1)
    in_regions = (call for call in calls if call.name in regions)
    return profiled.marked([call for call in in_regions if not call.without_grad or call.name in cache.without_grad])


def _grouping(regions: Mapping[str, Hashable]) -> dict[str, str]:
    """Each region with the first of its kind."""
    firsts: dict[Hashable, str] = {}
    return {name: firsts.setdefault(kind, name) for name, kind in regions.items()}


def _calls(call: Call) -> Iterator[Call]:
    yield call
    for child in call.children:
        yield from _calls(child)


def _kind(call: Call, trace: Trace) -> tuple[object, ...]:
    shapes = tuple((tuple(parameter.shape), parameter.requires_grad) for parameter in call.module.parameters())
    sizes = tuple(trace.allocations[index].size for index in call.inputs)
    return type(call.module), shapes, max(sizes, default=0), call.end - call.start


class _InnerRecomputeFailed(Unsuitable):
    """A region cannot be compiled with `torch.utils.checkpoint` inside it."""


class _FailedWithoutGrad(Unsuitable):
    """A region that runs under `no_grad` cannot be compiled."""


def _plainly(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _recomputing(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return checkpoint(lambda *inputs: forward(*inputs, **kwargs), *args, use_reentrant=False)


def _attention_policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_kept = is_repeatable_attention(op, args, kwargs)
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE


_SELECTIVE = functools.partial(create_selective_checkpoint_contexts, _attention_policy)


def _keeping_attention(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return checkpoint(lambda *inputs: forward(*inputs, **kwargs), *args, use_reentrant=False, context_fn=_SELECTIVE)


def _compiled(entry: Any, *, fuses: bool) -> Callable[..., Any]:
    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        capturable = is_capturable(graph, inputs)
        _compilations.append(entry.__name__)
        run = _torch.inductor(graph, inputs, _OPTIONS) if fuses else _torch.unfused(graph, inputs)

        is_new = True

        def call(*arguments: Any) -> Any:
            nonlocal is_new
            (runner, compiler), grad = _running[-1], torch.is_grad_enabled()
            if (stream := compiler.setup.stream) and any(map(stream.streams, arguments)):
                failure = Unsuitable if grad else _FailedWithoutGrad
                raise failure(Compile.name, "a block uses an offloaded weight that is not its own")
            if grad:
                compiler.changing.refuse(arguments)
            is_checked, is_new = is_new and grad and not compiler.setup.trial, False
            with compiler.changing.first_run(arguments) if is_checked else nullcontext():
                return runner.run(run, arguments, capturable) if runner else run(*arguments)

        return call

    # Dynamo caches guards and shapes by code object. With one for all, blocks of different widths would look dynamic.
    code = entry.__code__.replace(co_name=f"{entry.__name__}_{id(backend)}")
    return torch.compile(types.FunctionType(code, entry.__globals__), backend=backend, fullgraph=True)


@dataclass(eq=False)
class Compiler:
    setup: StepSetup
    inner_recompute: bool
    fuses: bool = False
    without_grad: bool = False
    recomputing: bool = False
    graph_runner: CudaGraphRunner | None = None
    #: The autograd nodes that regions have made. Their number differs between a capture and a replay.
    own_nodes: int = 0
    compilations: int = 0
    running: object = None
    #: For each checkpointed region, whether it is recomputed inside its compiled backward or by `checkpointing`.
    _recomputed_inside: dict[str, bool] = field(default_factory=dict)
    _keeps_attention: dict[str, bool] = field(default_factory=dict)
    _in_a_step: Switch = field(default_factory=Switch)
    #: The regions that read changing state, and those that have run under `no_grad` in this pass.
    _plain: set[str] = field(default_factory=set)
    _called: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.changing = ChangingState(self.setup.model, self.setup.state.written)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a patched model gets None for its compiler, and runs its plain code."""
        return type(None), ()

    def admits(self, name: str) -> bool:
        """Whether this call of a region is compiled."""
        if torch.is_grad_enabled():
            return name not in self._plain
        is_first = name in self.setup.facts.compilation.without_grad and name not in self._called
        self._called.add(name)
        has_modes = any(mode is not self.setup.stream for mode in _torch.function_modes())
        return is_first and self.without_grad and not (has_modes or torch.is_inference_mode_enabled())

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        self._called.clear()
        yield

    def takes_over(self, name: str, *, keeps_attention: bool) -> bool:
        """Recomputes a region inside its compiled backward, which leaves out what no gradient needs.

        That restores no buffer, so a region that reads its own state is left to the caller.
        """
        if name not in self.setup.facts.compilation.regions:
            return False
        self._keeps_attention[name] = keeps_attention
        readers = (m for m in self.setup.model.get_submodule(name).modules() if not _torch.only_records_statistics(m))
        tensors = (t for inner in readers for t in (*inner.parameters(recurse=False), *inner.buffers(recurse=False)))
        self._recomputed_inside[name] = self.inner_recompute and not any(t in self.setup.state.written for t in tensors)
        return self._recomputed_inside[name]

    @contextmanager
    def step(self) -> Iterator[None]:
        """Static shapes are faster and can be replayed, so they turn dynamic only at the second recompilation."""
        cache, before = self.setup.facts.compilation, len(_compilations)
        generalise, tiles = self.setup.facts.uneven or cache.recompiled, len(cache.tiles)
        with self._in_a_step.set(), _torch.strict_compilation(generalise=generalise, recomputing=self.recomputing):
            yield
        if not self.setup.trial:
            cache.recompiled |= len(_compilations) > before
            cache.tile_steps += len(cache.tiles) > tiles

    def run_tile(self, key: Hashable, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        """Runs a tile's chain of operators as fused kernels, or returns None."""
        layouts = tuple((tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad) for tensor in tensors)
        cache, key = self.setup.facts.compilation, (key, layouts, torch.is_grad_enabled())
        if not (self.fuses and self._in_a_step.on):
            return None
        known = cache.tiles
        cache.tiles_vary |= key not in known and cache.tile_steps >= _MOST_TILE_STEPS
        if cache.tiles_vary or (key not in known and len(known) >= _MOST_TILE_KINDS):
            return None
        nodes = _torch.graph_nodes_made()
        try:
            with _torch.unobserved():
                if key not in known:
                    # Without a table, torch 2.14 traces `detach` as an alias, which lets the gradient through.
                    graph = make_fx(function, decomposition_table={}, tracing_mode="fake")(*tensors)
                    known[key] = _torch.inductor(graph, tensors, _OPTIONS)
                return known[key] and known[key](*tensors)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logging.getLogger("lean_trainer").debug("a tile cannot be compiled: %s", summary(error))
            known[key] = None
            return None
        finally:
            self.own_nodes += _torch.graph_nodes_made() - nodes

    def run(self, name: str, kind: Hashable, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        facts, grad = self.setup.facts, torch.is_grad_enabled()
        inside = grad and self._recomputed_inside.get(name)
        entry = _plainly if not inside else _keeping_attention if self._keeps_attention[name] else _recomputing
        if not self._in_a_step.on:
            return entry(forward, args, kwargs)
        blamed = "compile" if self.fuses else NAME
        stream = self.setup.stream
        if any(mode is not stream for mode in _torch.function_modes()):
            raise Unsuitable(blamed, "the forward pass runs under a TorchFunctionMode, which must see each call")
        known, key = facts.compilation.compiled, (kind, entry, self.fuses, stream is None, grad, self.recomputing)
        if key not in known:
            known[key] = _compiled(entry, fuses=self.fuses)
        if self.setup.trial:
            _torch.mark_lengths(tensors_in((args, kwargs)), facts.lengths)
        # A backward graph cannot repeat the random draws of a forward graph.
        replayable = grad and (name not in self._recomputed_inside or (inside and not facts.random))
        _running.append((self.graph_runner if replayable else None, self))
        nodes, compilations, self.running = _torch.graph_nodes_made(), len(_compilations), object()
        try:
            with stream.in_block(module, blamed) if stream else nullcontext(), _torch.unobserved():
                return known[key](forward, args, kwargs)
        except (torch.OutOfMemoryError, Unsuitable, GraphChanged):
            raise
        except ReadsChangingState:
            if inside:
                raise _InnerRecomputeFailed(blamed, f"{name} reads a tensor that the pass changes") from None
            self._plain.add(name)
        except Exception as error:
            if isinstance(getattr(error, "inner_exception", None), torch.OutOfMemoryError):
                raise torch.OutOfMemoryError(str(error)) from error
            failure = _InnerRecomputeFailed if inside else Unsuitable if grad else _FailedWithoutGrad
            raise failure(blamed, f"{name or 'the model'} cannot be compiled ({summary(error)})") from error
        finally:
            _running.pop()
            self.running = None
            self.own_nodes += _torch.graph_nodes_made() - nodes
            self.compilations += len(_compilations) - compilations
        return forward(*args, **kwargs)


def _run_region(
    compiler: Compiler | None, name: str, kind: Hashable, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if compiler is None or not compiler.admits(name):
        return forward(*args, **kwargs)
    return compiler.run(name, kind, module, forward, args, kwargs)


def _install_compiler(setup: StepSetup, stack: ExitStack, *, inner_recompute: bool) -> Compiler:
    """`compile` and `cuda_graph` share one, which the first of them installs."""
    if isinstance(setup.compiler, Compiler):
        return setup.compiler
    if setup.stream and setup.tile_bytes:
        raise Unsuitable(Compile.name, "a compiled tile cannot fetch its weights")
    compiler = setup.compiler = Compiler(setup, inner_recompute)
    # The CPU's meter cannot see into compiled code, so trials there measure the plain code.
    if link.is_accelerator(setup.device) or not setup.trial:
        setup.step_contexts.append(compiler.step)
    setup.forward_contexts.append(compiler.forward_pass)
    setup.spares_cache = True  # Each layer would be compiled anew for its index in a generation cache.
    for name, kind in setup.facts.compilation.regions.items():
        region = setup.model.get_submodule(name)
        if setup.stream:
            setup.stream.prepare_block(region)
        stack.enter_context(patched(region, _run_region, compiler, name, kind))
    return compiler
