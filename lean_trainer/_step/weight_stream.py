"""Copies a weight to the device for each operator that uses it, from the host or from the ranks that share it.

In a step such a parameter is a placeholder on the device that holds no data. Every torch call gets a fresh copy in
its place, wherever in the model the call is, and the copy's gradient flows to the parameter as usual.
"""

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lean_trainer._core import _torch
from lean_trainer._core.errors import KeepWhole, Unsuitable
from lean_trainer._core.guards import (
    BeforeEachOperator,
    fetching_weights,
    named_arguments,
    reads_values,
    works_in_place,
    written_tensors,
)
from lean_trainer._core.memory import link
from lean_trainer._core.memory.storages import storage_ids, tensors_in
from lean_trainer._core.patching import can_patch, patched, patched_as_method
from lean_trainer._core.tensors import needs_no_value
from lean_trainer._core.trees import map_leaves
from lean_trainer._optim.true_weights import as_stored
from lean_trainer._optim.weights import Weights
from lean_trainer._step.partial_gradients import PartialGradients
from lean_trainer._step.saved_tensors import holding
from lean_trainer._step.setup import StepSetup

#: Most calls have only such arguments, and so no weight.
_PLAIN = frozenset({Tensor, int, float, bool, str, type(None), torch.dtype, torch.device})
#: For the modules inside compiled blocks, whose patches are all one function.
_streams: dict[nn.Module, "WeightStream"] = {}


class HostSource:
    """Copies weights from pinned memory, on a side stream."""

    def __init__(self, strategy: str, device: torch.device) -> None:
        self._strategy, self._device, self._lane = strategy, device, link.link_of(device, "weights")

    def refusal(self, reason: str, names: Iterable[str]) -> BaseException:
        """For weights that cannot be streamed."""
        return Unsuitable(self._strategy, reason, modules=tuple(names))

    def outside_step(self, stream: "WeightStream") -> AbstractContextManager[Any]:
        """Around a call of the model by a hook, or by its own checkpointing."""
        return stream if stream.weights.concealed else stream.hook_pass()

    def empty_like(self, weight: Tensor, device: torch.device | str) -> Tensor:
        return torch.empty_like(weight, device=device)

    def send(self, values: Mapping[Tensor, Tensor]) -> dict[Tensor, tuple[Tensor, Any]]:
        """For each parameter, the copy that is being filled from its values, and what to `wait` for."""
        lane, copies = self._lane, self._allocate(values)  # First, so that an OOM frees no copy that is being filled.
        free = lane.mark(lane.main)
        return {p: (copy, lane.copy(lane.inbound, [(copy, values[p])], after=free)) for p, copy in copies.items()}

    def _allocate(self, values: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        return {parameter: self.empty_like(value, self._device) for parameter, value in values.items()}

    def wait(self, arrival: Any) -> None:
        self._lane.main.wait_event(arrival)

    def synchronize(self) -> None:
        """Waits until no copy reads the host's weights any more."""
        self._lane.mark(self._lane.inbound).synchronize()


class ShardSource(HostSource):
    """Sharded weights for the passes that are no training step. Only an evaluation needs the true values.

    The planner's passes take this rank's shard for every rank's, and so communicate with nobody.
    """

    def __init__(self, weights: Weights, device: torch.device, *, evaluating: bool) -> None:
        self._shards, self._device, self._evaluating = weights.shards, device, evaluating

    def refusal(self, reason: str, names: Iterable[str]) -> BaseException:
        if self._evaluating:
            return ValueError(f"The weight {min(names)} is sharded, and {reason}. Do that in a hook.")
        return KeepWhole(*names)

    def outside_step(self, stream: "WeightStream") -> AbstractContextManager[Any]:
        return stream if self._shards.in_pass.on else nullcontext()

    def empty_like(self, weight: Tensor, device: torch.device | str) -> Tensor:
        return torch.empty(weight.shape, dtype=weight.dtype, device=device)

    def send(self, values: Mapping[Tensor, Tensor]) -> dict[Tensor, tuple[Tensor, Any]]:
        if self._evaluating:
            return {p: (self._shards.fetch(p, p.dtype, self._device), None) for p in values}
        copies = self._allocate(values)
        for parameter, copy in copies.items():
            shard = self._shards.set_aside[parameter]
            for rows in copy.split(len(shard)):
                rows.copy_(shard[: len(rows)])
        return {parameter: (copy, None) for parameter, copy in copies.items()}

    def wait(self, arrival: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass


def stream_shards(setup: StepSetup, stack: ExitStack) -> None:
    weights = setup.state.weights
    names: dict[Tensor, str] = {p: name for name, p in setup.model.named_parameters() if p in weights.shards.shapes}
    stream_weights(setup, stack, names, ShardSource(weights, setup.device, evaluating=setup.evaluating), lambda _: 0)


def stream_weights(
    setup: StepSetup, stack: ExitStack, names: Mapping[Tensor, str], source: HostSource, window_for: Callable[..., int]
) -> None:
    """`window_for` takes the weights' sizes, and gives the number of bytes to prefetch."""
    trains = setup.state.weights.trains
    sizes = {p: p.numel() * setup.downcast.get(p, torch.float32 if trains(p) else p.dtype).itemsize for p in names}
    stream = WeightStream(setup.state.weights, names, source, setup.device, window_for(sizes.values()))
    stream.sizes, setup.stream = sizes, stream
    stack.callback(stream.forget)
    setup.forward_contexts.append(lambda: stream.forward_pass(checking=setup.checking))
    setup.holders.insert(0, stream.hold)
    if setup.trial:
        setup.step_contexts.append(lambda: nullcontext() if setup.timed else stream.refusing_direct_reads())
    models = setup.state.models()
    owners = (m for m in models.modules() if any(p in names for p in m.parameters(recurse=False)))
    for module in filter(can_patch, dict.fromkeys([*models, *owners])):
        stream.patches[module] = stack.enter_context(ExitStack())
        stream.patches[module].enter_context(patched(module, _streaming, stream))


def _streaming(stream: "WeightStream | None", module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if stream is None or stream in _torch.function_modes():
        return forward(*args, **kwargs)
    with stream.source.outside_step(stream):
        return forward(*args, **kwargs)


def _streaming_unless_compiled(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    return _streaming(_streams.get(module), module, forward, *args, **kwargs)


class WeightStream(TorchFunctionMode):
    """`window` is how many bytes may be prefetched."""

    def __init__(
        self, weights: Weights, names: Mapping[Tensor, str], source: HostSource, device: torch.device, window: int
    ) -> None:
        self.weights, self._names, self.source, self._device, self._window = weights, names, source, device, window
        self.partial_grads = PartialGradients(window if link.is_accelerator(device) else math.inf)
        self._for_hook = False
        #: Each weight's bytes in a step, and what undoes the patch of each module that a hook may call.
        self.sizes: Mapping[Tensor, int] = {}
        self.patches: dict[nn.Module, ExitStack] = {}
        #: The copies that are still alive, and the parameter of each by its storage's id.
        self._live: weakref.WeakValueDictionary[Tensor, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._owners: dict[int, Tensor] = {}
        #: The order of the last pass's fetches predicts this one's.
        self._expected: deque[Tensor] = deque()
        self._fetched: list[Tensor] = []
        self._prefetched: deque[tuple[Tensor, Tensor, Any]] = deque()
        self._kept_alive: deque[Tensor] = deque(maxlen=4)
        self._block_copies: dict[Tensor, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a patched model has weights of its own, and gets None for its stream."""
        return type(None), ()

    @contextmanager
    def forward_pass(self, *, checking: bool = False) -> Iterator[None]:
        self.forget()
        self._expected, self._fetched = deque(self._fetched), []
        with self, BeforeEachOperator(self._refuse_operator_writes) if checking else nullcontext():
            yield

    def prepare_block(self, block: nn.Module) -> None:
        """For one that is compiled, and so takes all its weights at once. Those of the next are fetched meanwhile."""
        self._window = max(self._window, sum(self.sizes.get(parameter, 0) for parameter in block.parameters()))
        for module in filter(self.patches.__contains__, block.modules()):
            (patch := self.patches[module]).close()
            patch.enter_context(patched_as_method(module, _streaming_unless_compiled))
            _streams[module] = self
            patch.callback(_streams.pop, module, None)

    @contextmanager
    def in_block(self, block: nn.Module, strategy: str) -> Iterator[None]:
        """Its parameters show their copies' data, so it is traced as if none were offloaded.

        They stay the same objects, since its code may look one up. The compiled graph must take them `as_fetched`.
        """
        with _torch.function_modes_removed():
            placeholders = {parameter: parameter.data for parameter in block.parameters() if parameter in self._names}
            if any(type(parameter) is not nn.Parameter for parameter in placeholders):
                raise Unsuitable(strategy, "a block with a subclass of Parameter cannot fetch its weights")
            copies = self._block_copies = {parameter: self._copy_of(parameter) for parameter in placeholders}
            try:
                for parameter, copy in copies.items():
                    parameter.data = copy.detach()
                addresses = list(map(Tensor.data_ptr, (*copies, *copies.values())))
                yield
                if addresses != list(map(Tensor.data_ptr, (*copies, *copies.values()))):
                    raise Unsuitable(strategy, "a block that assigns to a weight cannot fetch its weights")
            finally:
                self._block_copies = {}
                for parameter, placeholder in placeholders.items():
                    parameter.data = placeholder

    def as_fetched(self, value: Any) -> Any:
        """The copy of a weight of the running block, which autograd can save. Anything else is returned as it is."""
        return self._block_copies.get(value, value) if isinstance(value, Tensor) else value

    def streams(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self._names

    @contextmanager
    def hook_pass(self) -> Iterator[None]:
        """Between steps the parameters show their values on the host, and the hook may go on to write to them."""
        with as_stored():
            self.weights.conceal()
            self.forget()
            self._for_hook, self._expected, fetched = True, deque(), list(self._fetched)
            try:
                with self, holding([self.hold]):
                    yield
            finally:
                self._for_hook, self._fetched = False, fetched
                self.forget()
                self.source.synchronize()
                self.weights.reveal()

    @contextmanager
    def refusing_direct_reads(self) -> Iterator[None]:
        """The backward pass can run Python too, and nothing there fetches a weight."""
        offloaded = self.weights.offloaded
        placeholders = {key: name for p, name in self._names.items() if p in offloaded for key in storage_ids(p)}
        read: set[str] = set()

        def note_reads(op: Any, args: Any, kwargs: Any) -> None:
            if reads_values(op):
                read.update(placeholders[key] for key in storage_ids(args) & placeholders.keys())

        with BeforeEachOperator(note_reads):
            yield
        if read:
            raise self.source.refusal("the backward pass reads it directly", read)

    def forget(self) -> None:
        """The weights may have been updated since any copy was made."""
        self._drop_prefetched()
        self._live.clear()
        self._kept_alive.clear()
        self.partial_grads.clear()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (works_in_place(func) or "out" in kwargs or kwargs.get("inplace")) and not self._for_hook:
            for tensor in tensors_in(kwargs.get("out", args[:1])):  # It may be a view of a copy, or its `.data`.
                self._refuse_write(tensor if tensor in self._names else self._owner(tensor))
        if _PLAIN.issuperset(map(type, args)) and _PLAIN.issuperset(map(type, kwargs.values())):
            return func(*args, **kwargs)
        given = tensors_in((*args, *kwargs.values()))
        used = [tensor for tensor in given if type(tensor) is not Tensor and tensor in self._names]
        if not used:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if needs_no_value(func):
            return func(*args, **kwargs)
        if name == "__set__":
            self._refuse_write(used[0])
        copies = {parameter: self._copy_of(parameter) for parameter in dict.fromkeys(used)}
        if name == "data_ptr":  # A kernel is about to be launched on it.
            self._kept_alive.extend(copies.values())

        def swap(leaf: Any) -> Any:
            return copies.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf

        if kwargs or any(isinstance(value, list | tuple | dict) for value in args):
            args, kwargs = map_leaves(swap, (args, kwargs))
        return func(*map(swap, args), **kwargs)

    def _refuse_write(self, parameter: Tensor | None) -> None:
        """A write to a copy would be lost."""
        if parameter is not None:
            raise self.source.refusal("the forward pass writes to it", [self._names[parameter]])

    def _refuse_operator_writes(self, op: Any, args: Any, kwargs: Any) -> None:
        self._refuse_write(self._owner(written_tensors(op, named_arguments(op, args, kwargs))))

    def _owner(self, tensors: Any) -> Tensor | None:
        """The parameter whose copy shares memory with one of these."""
        return next((self._owners[key] for key in storage_ids(tensors) if key in self._owners), None)

    def _copy_of(self, parameter: Tensor) -> Tensor:
        if not self._for_hook:
            if _torch.in_func_transform():
                raise self.source.refusal("a transform of torch.func uses it", [self._names[parameter]])
            return _Fetch.apply(parameter, self)
        if parameter not in self.weights.offloaded:
            return parameter
        anchor = torch.empty(0, device=self._device, requires_grad=parameter.requires_grad)
        return _FetchForHook.apply(anchor, [parameter], self)

    def hold(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        """A weight that is saved for backward is dropped, and fetched again."""
        if tensor in self._names:  # A custom function has saved the placeholder itself.
            return functools.partial(self.fetch, tensor)
        if (parameter := self._owner(tensor)) is None:
            return None
        layout: Any = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: self.fetch(parameter).as_strided(*layout)

    def fetch(self, parameter: Tensor) -> Tensor:
        # A copy that is made under inference mode may be used after it.
        with _torch.without_function_modes(), fetching_weights.set(), torch.inference_mode(False):
            if (storage := self._live.get(parameter)) is not None:
                with _torch.unobserved():
                    strides = self.source.empty_like(self._values(parameter), "meta").stride()
                    return parameter.new_empty(0, device=self._device).set_(storage, 0, parameter.shape, strides)
            self._fetched.append(parameter)
            if not (self._prefetched and self._prefetched[0][0] is parameter):
                self._skip_to(parameter)
            _, copy, arrival = self._prefetched.popleft()
            self._prefetch()
            self.source.wait(arrival)
            if not self.weights.concealed:  # This is a hook's backward pass.
                self.source.synchronize()
            storage = self._live[parameter] = copy.untyped_storage()
            key = _torch.storage_id(storage)
            self._owners[key] = parameter
            weakref.finalize(storage, self._owners.pop, key, None)
            return copy

    def _skip_to(self, parameter: Tensor) -> None:
        """This pass has left the last one's order, or the weight is too large to have been prefetched."""
        self._expected.extendleft(reversed([other for other, _, _ in self._prefetched]))
        self._drop_prefetched()
        if any(other is parameter for other in self._expected):
            while self._expected.popleft() is not parameter:
                pass
        self._send([parameter])

    def _prefetch(self) -> None:
        room = self._window - sum(copy.nbytes for _, copy, _ in self._prefetched)
        due: dict[Tensor, None] = {}
        while self._expected and (room := room - self._expected[0].nbytes) >= 0:
            if self._expected[0] in due:  # One `send` takes each weight once.
                self._send(due)
                due = {}
            due[self._expected.popleft()] = None
        if due:
            self._send(due)

    def _values(self, parameter: Tensor) -> Tensor:
        return self.weights.offloaded.get(parameter, parameter.data)

    def _send(self, parameters: Collection[Tensor]) -> None:
        sent = self.source.send({parameter: self._values(parameter) for parameter in parameters})
        self._prefetched.extend((parameter, *sent[parameter]) for parameter in parameters)

    def _drop_prefetched(self) -> None:
        while self._prefetched:
            self.source.wait(self._prefetched.pop()[2])


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, stream: WeightStream) -> Tensor:
        ctx.parameter, ctx.partial_grads = parameter, stream.partial_grads
        stream.partial_grads.expect(parameter, ctx)
        return stream.fetch(parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        return ctx.partial_grads.add(ctx.parameter, ctx, grad), None


class _FetchForHook(torch.autograd.Function):
    """A hook's backward pass finds the parameter on the host, where autograd would not deliver a GPU's gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor], stream: WeightStream) -> Tensor:
        (ctx.parameter,) = boxed
        return stream.fetch(ctx.parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        parameter = ctx.parameter
        if parameter.grad is None:
            parameter.grad = grad.to(parameter.device, copy=True)
        else:
            parameter.grad.add_(grad.to(parameter.device))
        return None, None, None
