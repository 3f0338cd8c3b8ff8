"""Runs regions and tiles as compiled code, for the length of a plan."""

import functools
import logging
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lean_trainer._core import _torch
from lean_trainer._core.errors import GraphChanged, Unsuitable, summary
from lean_trainer._core.guards import is_repeatable_attention
from lean_trainer._core.memory import link
from lean_trainer._core.memory.storages import tensors_in
from lean_trainer._core.patching import Switch, patched
from lean_trainer._core.stance import eager
from lean_trainer._step.setup import StepSetup
from lean_trainer.strategies.compilation.changing_state import ChangingState, ReadsChangingState
from lean_trainer.strategies.compilation.graph_runner import NAME, CudaGraphRunner, is_capturable
from lean_trainer.strategies.compilation.regions import COMPILE

#: A tile's code is compiled for each shape. Beyond so many, new ones run as they are.
_MOST_TILE_KINDS = 32
#: The first step and a short last batch bring new tiles. If more steps do, all tiles run as they are.
_MOST_TILE_STEPS = 2
# Benchmarking kernels, or padded copies of matrices, would take memory that no plan has foreseen.
_OPTIONS = {"triton.autotune_pointwise": False, "shape_padding": False}
#: For each region that is running. Compiled code outlives a plan, and finds its runner and its compiler here.
_running: list[tuple[CudaGraphRunner | None, "Compiler"]] = []
_compilations: list[str] = []


class InnerRecomputeFailed(Unsuitable):
    """A region cannot be compiled with `torch.utils.checkpoint` inside it."""


class FailedWithoutGrad(Unsuitable):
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
            if stream := compiler.setup.stream:
                arguments = tuple(map(stream.as_fetched, arguments))
                if any(map(stream.streams, arguments)):
                    failure = Unsuitable if grad else FailedWithoutGrad
                    raise failure(COMPILE, "a block uses an offloaded weight that is not its own")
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
    #: Whether regions are compiled under `no_grad` too, and whether their light operators run again in backward.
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
        blamed = COMPILE if self.fuses else NAME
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
            with (
                stream.in_block(module, blamed) if stream else nullcontext(),
                _torch.unobserved(),
                eager.lifted(),
            ):
                return known[key](forward, args, kwargs)
        except (torch.OutOfMemoryError, Unsuitable, GraphChanged):
            raise
        except ReadsChangingState:
            if inside:
                raise InnerRecomputeFailed(blamed, f"{name} reads a tensor that the pass changes") from None
            self._plain.add(name)
        except Exception as error:
            if isinstance(getattr(error, "inner_exception", None), torch.OutOfMemoryError):
                raise torch.OutOfMemoryError(str(error)) from error
            failure = InnerRecomputeFailed if inside else Unsuitable if grad else FailedWithoutGrad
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


def install_compiler(setup: StepSetup, stack: ExitStack, *, inner_recompute: bool) -> Compiler:
    """`compile` and `cuda_graph` share one, which the first of them installs."""
    if isinstance(setup.compiler, Compiler):
        return setup.compiler
    if setup.stream and setup.tile_bytes:
        raise Unsuitable(COMPILE, "a compiled tile cannot fetch its weights")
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
