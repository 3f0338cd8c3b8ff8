"""Runs a model's regions through `torch.compile`."""

import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lean_trainer import _torch
from lean_trainer._errors import Unsuitable, summary
from lean_trainer._memory import link
from lean_trainer._memory.storages import tensors_in
from lean_trainer._patching import Switch, patched
from lean_trainer.strategies._replay import NAME as GRAPH
from lean_trainer.strategies._replay import Replayer, is_capturable
from lean_trainer.strategies.base import Setup

# Benchmarking kernels, or padded copies of matrices, would take memory that no plan has foreseen.
_OPTIONS = {"triton.autotune_pointwise": False, "shape_padding": False}
#: The replayers of the regions that are running. Compiled code outlives a plan, and finds its replayer here.
_replayers: list[Replayer | None] = [None]
_compilations: list[str] = []


class InnerRecomputeFailed(Unsuitable):
    pass


def _plainly(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _recomputing(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return checkpoint(lambda *inputs: forward(*inputs, **kwargs), *args, use_reentrant=False)


def _compiled(entry: Any, *, fuses: bool) -> Callable[..., Any]:
    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        capturable = is_capturable(graph, inputs)
        _compilations.append(entry.__name__)
        run = _torch.inductor(graph, inputs, _OPTIONS) if fuses else _torch.unfused(graph, inputs)

        def call(*arguments: Any) -> Any:
            replayer = _replayers[-1]
            return replayer.run(run, arguments, capturable) if replayer else run(*arguments)

        return call

    # Guards and shapes are kept by code object. With one for all, blocks of different widths would look dynamic.
    code = entry.__code__.replace(co_name=f"{entry.__name__}_{id(backend)}")
    return torch.compile(types.FunctionType(code, entry.__globals__), backend=backend, fullgraph=True)


class Compiler:
    def __init__(self, setup: Setup | None = None, *, inner_recompute: bool = False) -> None:
        self.fuses = False
        self.replayer: Replayer | None = None
        #: The autograd nodes of regions, whose number differs between a capture and a replay, and the compilations.
        self.own_nodes = self.compilations = 0
        self._setup = setup
        self._inner_recompute = inner_recompute
        self._recomputed: set[str] = set()
        self._outside: set[str] = set()
        self._switch = Switch()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a patched model gets a compiler that is never switched on."""
        return Compiler, ()

    def takes_over(self, name: str) -> bool:
        """Recomputes a region inside its compiled backward, which leaves out what no gradient needs.

        That replays no buffer, so a region that reads its own state is left to the caller.
        """
        assert self._setup is not None
        findings = self._setup._findings
        if name not in findings.regions:
            return False
        module = self._setup.model.get_submodule(name)
        readers = (inner for inner in module.modules() if not _torch.only_records_statistics(inner))
        tensors = (t for inner in readers for t in (*inner.parameters(recurse=False), *inner.buffers(recurse=False)))
        stateless = not any(tensor in findings.written for tensor in tensors)
        (self._recomputed if self._inner_recompute and stateless else self._outside).add(name)
        return name in self._recomputed

    @contextmanager
    def step(self) -> Iterator[None]:
        """Code for fixed shapes is faster and can be replayed, so one surprise, such as a last batch, gets its own."""
        assert self._setup is not None
        findings, before = self._setup._findings, len(_compilations)
        with self._switch.set(), _torch.strict_compilation(generalise=findings.uneven or findings.recompiled):
            yield
        findings.recompiled |= len(_compilations) > before and not self._setup.trial

    def run(self, name: str, kind: Hashable, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        entry = _recomputing if name in self._recomputed else _plainly
        if self._setup is None or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if not self._switch.on:
            return entry(forward, args, kwargs)
        blamed = "compile" if self.fuses else GRAPH
        if _torch.function_modes():
            raise Unsuitable(blamed, "each call of the forward pass must be watched")
        known, key = self._setup._findings.compiled, (kind, entry, self.fuses)
        if key not in known:
            known[key] = _compiled(entry, fuses=self.fuses)
        if self._setup.trial:
            _torch.mark_lengths(tensors_in((args, kwargs)), self._setup._findings.lengths)
        # A backward graph cannot go back to the random draws of a forward graph.
        redraws = entry is _recomputing and self._setup._findings.random
        _replayers.append(None if redraws or name in self._outside else self.replayer)
        nodes, compilations = _torch.graph_nodes_made(), len(_compilations)
        try:
            with _torch.unobserved():
                return known[key](forward, args, kwargs)
        except (torch.OutOfMemoryError, Unsuitable):
            raise
        except Exception as error:
            if isinstance(getattr(error, "inner_exception", None), torch.OutOfMemoryError):
                raise torch.OutOfMemoryError(str(error)) from error
            failure = InnerRecomputeFailed if entry is _recomputing else Unsuitable
            raise failure(blamed, f"{name or 'the model'} cannot be compiled ({summary(error)})") from error
        finally:
            _replayers.pop()
            self.own_nodes += _torch.graph_nodes_made() - nodes
            self.compilations += len(_compilations) - compilations


@contextmanager
def compiler_of(setup: Setup, *, inner_recompute: bool) -> Iterator[Compiler]:
    """`compile` and `cuda_graph` share one, which the first of them installs."""
    with ExitStack() as stack:
        if setup._compiler is None:
            compiler = setup._compiler = Compiler(setup, inner_recompute=inner_recompute)
            # The CPU's meter cannot see into compiled code, so trials there measure the plain code.
            if link.is_remote(setup.device) or not setup.trial:
                setup._step_contexts.append(compiler.step)
            setup._spares_cache = True  # Each layer would be compiled anew for its place in the cache.
            for name, kind in setup._findings.regions.items():
                stack.enter_context(patched(setup.model.get_submodule(name), Compiler.run, compiler, name, kind))
        yield setup._compiler
