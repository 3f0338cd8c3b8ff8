"""Applies strategies, and runs one forward pass under them, without a key-value cache where it needs none."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lean_trainer._core import _torch, trees
from lean_trainer._core.errors import DoubleBackward
from lean_trainer._core.patching import Switch, can_patch, patched
from lean_trainer._core.tensors import SIXTEEN_BITS, upcast
from lean_trainer._step.job import Job
from lean_trainer._step.losses.terms import Loss, Scalars
from lean_trainer._step.prefetch import BatchPrefetcher
from lean_trainer._step.saved_tensors import cudnn_enabled, holding
from lean_trainer._step.setup import AppliedStrategy, StepSetup
from lean_trainer._step.weight_stream import stream_shards


@contextmanager
def applied(
    job: Job, strategies: Iterable[AppliedStrategy], *, trial: bool, evaluating: bool = False, stepping: bool = False
) -> Iterator[StepSetup]:
    """The one place where strategies are applied, and so the owner of their order.

    Unless it is for `stepping`, the passes fetch each sharded weight by themselves.
    """
    setup = StepSetup(job.model, job.device, trial, facts=job.facts, state=job.state)
    setup.evaluating = setup.spares_cache = evaluating
    with ExitStack() as stack:
        for strategy in sorted(strategies, key=lambda strategy: strategy.order):
            stack.enter_context(strategy.apply(setup))
        if job.weights.shards.shapes and not stepping:
            stream_shards(setup, stack)
        if setup.spares_cache:  # Last, so that no strategy's patch is handed the cache.
            withholding = withhold_cache(job.state.models(), stack)
            setup.forward_contexts.append(lambda: withholding.set(job.facts.spares_cache))
        if job.facts.double_backward:  # The fused attention and RNN kernels have no second derivative.
            setup.forward_contexts.append(functools.partial(sdpa_kernel, SDPBackend.MATH))
            if any(isinstance(module, nn.RNNBase) for module in job.weights.modules()):
                setup.forward_contexts.append(functools.partial(cudnn_enabled, False))
        elif job.facts.uneven:  # cuDNN compiles a kernel for each shape, which is slow and grows the context.
            others: list[SDPBackend] = [k for k in _torch.attention_kernels() if k != SDPBackend.CUDNN_ATTENTION]
            if others:
                setup.forward_contexts.append(functools.partial(sdpa_kernel, others))
        stack.callback(job.weights.reveal)
        yield setup


def working_dtypes(job: Job, setup: StepSetup) -> dict[Tensor, torch.dtype]:
    return job.weights.working_dtypes(setup.downcast, upcast_frozen=job.facts.upcast_frozen)


@contextmanager
def arranged(job: Job, setup: StepSetup) -> Iterator[dict[Tensor, torch.dtype]]:
    """Puts the weights in place for passes without an update."""
    dtypes = working_dtypes(job, setup)
    job.weights.arrange(job.device, dtypes, offloaded=setup.placement.offloaded_weights)
    with job.weights.shards.in_passes():
        yield dtypes


def _unshared(leaf: Any) -> Any:
    """A pass may write to a NumPy array, and nothing would show that."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


class Forward:
    def __init__(self, job: Job, setup: StepSetup, compute: Callable[[Any], Loss] | None = None) -> None:
        self._job, self._setup, self._compute = job, setup, compute
        #: The loss scale that `Engine.grad` uses, and whether the last pass called it.
        self.scale, self.differentiated = 1.0, False
        self.prefetcher: BatchPrefetcher | None = None
        #: Whether the values of the loss's terms are recorded.
        self.records = False
        # Inputs that were cast to match a 16-bit model must now match its upcast weights.
        parameters = job.weights.parameters()
        arrived_in_16_bits = any(job.weights.arrived_dtype(p) in SIXTEEN_BITS for p in parameters)
        self._upcasts_inputs = arrived_in_16_bits and not any(p.dtype in SIXTEEN_BITS for p in parameters)

    def __call__(self, batch: Any) -> Loss:
        job, setup, weighting = self._job, self._setup, self._job.facts.weighting
        batch = self.prefetcher.take(batch) if self.prefetcher else batch
        # New containers in any case, since popping the labels off a batch is common.
        batch = job.move_batch(trees.clone(batch) if job.facts.copies_batch else trees.map_leaves(_unshared, batch))
        batch = upcast(batch) if self._upcasts_inputs else batch
        with torch.enable_grad(), ExitStack() as contexts:
            self.differentiated, job.differentiate = False, self._differentiate
            contexts.callback(setattr, job, "differentiate", None)
            job.state.auxiliary.watch(contexts)
            if setup.holders:
                contexts.enter_context(holding(setup.holders))
            for context in setup.forward_contexts:
                contexts.enter_context(context())
            records = self.records or (weighting is not None and weighting.needs_scalars)
            scalars = contexts.enter_context(Scalars()) if records else None
            loss = self._compute(batch) if self._compute else Loss.read(job.loss_fn(batch))
            loss.scalars = scalars
        self._prepare_backward([loss.value])
        return loss

    def _prepare_backward(self, outputs: Sequence[Tensor]) -> None:
        for prepare in self._setup.before_backward:
            prepare(outputs)

    def _differentiate(self, outputs: Sequence[Tensor], inputs: Any, **keywords: Any) -> Any:
        if not self._job.facts.double_backward:
            raise DoubleBackward
        self.differentiated = True
        self._prepare_backward(outputs)
        with torch.autocast(self._job.device.type, enabled=False):
            if self.scale == 1:
                return torch.autograd.grad(outputs, inputs, **keywords)
            grads = torch.autograd.grad([output * self.scale for output in outputs], inputs, **keywords)
            return trees.map_leaves(lambda grad: None if grad is None else upcast(grad) / self.scale, grads)


def _is_cache(value: object) -> bool:
    return hasattr(type(value), "get_seq_length")


def decoders_of(model: nn.Module) -> list[nn.Module]:
    """The modules that may make a cache for a list of layers below them."""
    return [
        module
        for module in model.modules()
        if getattr(vars(module).get("config"), "use_cache", None) is True
        and can_patch(module)
        and any(isinstance(inner, nn.ModuleList) for inner in module.modules())
    ]


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_layer = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from [child] if is_layer else _layers_of(child)


class _Calls:
    def __init__(self) -> None:
        #: On in a pass of the step, inside a decoder, and inside one whose caller has not asked for a cache.
        self.in_step, self.in_decoder, self.withholding = Switch(), Switch(), Switch()


def withhold_cache(model: nn.Module, stack: ExitStack) -> Switch:
    """While the switch is on, a key-value cache that a decoder has made for itself stays empty.

    The model's `use_cache` stays as it is. It also decides other things, such as whether packed documents are masked.
    """
    calls, decoders = _Calls(), decoders_of(model)
    for layer in dict.fromkeys(layer for decoder in decoders for layer in _layers_of(decoder) if can_patch(layer)):
        stack.enter_context(patched(layer, _layer, calls))
    for decoder in decoders:
        stack.enter_context(patched(decoder, _decoder, calls))
    return calls.in_step


def _decoder(calls: _Calls, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if calls.in_decoder.on or not calls.in_step.on:
        return forward(*args, **kwargs)
    wanted = bool(kwargs.get("use_cache")) or any(map(_is_cache, (*args, *kwargs.values())))
    with calls.in_decoder.set(), calls.withholding.set(not wanted):
        output = forward(*args, **kwargs)
    if wanted:
        return output
    if dataclasses.is_dataclass(output) and not isinstance(output, type):
        caches = {name: None for name, value in vars(output).items() if _is_cache(value)}
        return dataclasses.replace(output, **caches) if caches else output
    return tuple(None if _is_cache(item) else item for item in output) if type(output) is tuple else output


def _layer(calls: _Calls, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if calls.withholding.on:
        args = tuple(None if _is_cache(value) else value for value in args)
        kwargs = {name: None if _is_cache(value) else value for name, value in kwargs.items()}
    return forward(*args, **kwargs)
