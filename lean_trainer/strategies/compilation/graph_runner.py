"""Captures and replays the forward and the backward of each region as two CUDA graphs.

What is captured is a traced graph: a function of its tensors alone, whose guards have just passed. All graphs
share one pool of memory, so they are replayed only while the calls come in the order of their capture.

The static buffers through which tensors enter and leave a graph lie in that pool too, and later graphs reuse their
memory. So inputs may be written only just before their graph's replay, and outputs read only just after it.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lean_trainer._core import _torch
from lean_trainer._core.errors import Unsuitable, summary
from lean_trainer._core.memory.host import dense_strides
from lean_trainer._core.memory.storages import aligned_bytes

NAME = "cuda_graph"
#: A capture repays itself after about this many passes. After three that have not, the strategy is dropped.
_WORTHWHILE, _MOST_WASTED = 8, 3
#: The code that is captured, or its replay.
_Graph = Callable[[], None]


def is_capturable(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether nothing in the graph is a number or a tensor on the host."""
    values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
    devices = {value.device for value in values if isinstance(value, Tensor)}
    symbolic = any(isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) for value in values)
    return len(devices) == 1 and not symbolic and all(isinstance(value, Tensor) for value in inputs)


class _Layout(NamedTuple):
    """`empty_like` of a tensor on the meta device would run in Python, and take ten times as long as these do."""

    dtype: torch.dtype
    shape: torch.Size
    strides: Sequence[int]

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tensor.dtype, tensor.shape, dense_strides(tensor))

    def copy_of(self, tensor: Tensor) -> Tensor:
        return tensor.new_empty_strided(self.shape, self.strides, dtype=self.dtype).copy_(tensor)

    def uninitialized(self, device: torch.device) -> Tensor:
        """With deterministic algorithms, `torch.empty` launches a kernel that fills the memory."""
        storage = torch.UntypedStorage(self.shape.numel() * self.dtype.itemsize, device=device)
        return torch.empty(0, dtype=self.dtype, device=device).set_(storage, 0, self.shape, self.strides)


class StaticInputs:
    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._layouts = list(map(_Layout.of, likes))
        self._owners: list[Tensor] = []
        self._buffers: list[Tensor] = []

    def allocate(self, device: torch.device) -> None:
        """Call it first in a capture, or the graph's own kernels could overwrite what has been put here."""
        self._owners = [layout.uninitialized(device) for layout in self._layouts]
        self._buffers = list(map(_torch.unowned, self._owners))

    def put(self, tensors: Sequence[Tensor]) -> None:
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            buffer.copy_(tensor)

    def take(self) -> list[Tensor]:
        """For use in the capture. The tensors that it first returns own the memory, which is freed with them."""
        owners, self._owners = self._owners, []
        return [tensor.data for tensor in owners or self._buffers]


class StaticOutputs:
    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._layouts = list(map(_Layout.of, likes))
        self._buffers: list[Tensor] = []

    def put(self, tensors: Sequence[Tensor]) -> None:
        """Call it in the capture. The tensors must live until that ends."""
        self._buffers = list(map(_torch.unowned, tensors))

    def take(self) -> list[Tensor]:
        return [layout.copy_of(buffer) for layout, buffer in zip(self._layouts, self._buffers, strict=True)]


class PackedOutputs:
    """Many static outputs. The graph packs them, so that the host launches one copy and gets views of it."""

    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._layouts: list[tuple[torch.dtype, torch.Size, Sequence[int], int]] = []
        self._size = 0
        for like in likes:
            self._layouts.append((*_Layout.of(like), self._size // like.element_size()))
            self._size += aligned_bytes(like)
        self._buffer: Tensor | None = None

    def put(self, tensors: Sequence[Tensor]) -> None:
        """Call it last in a capture."""
        if tensors:
            memory = torch.empty(self._size, dtype=torch.uint8, device=tensors[0].device)
            with torch.no_grad():
                _torch.copy_all(self._views(memory), list(tensors))
            self._buffer = _torch.unowned(memory)

    def take(self) -> list[Tensor]:
        return [] if self._buffer is None else self._views(self._buffer.clone())

    def _views(self, memory: Tensor) -> list[Tensor]:
        typed = {dtype: memory.view(dtype) for dtype, *_ in self._layouts}
        return [typed[dtype].as_strided(shape, strides, offset) for dtype, shape, strides, offset in self._layouts]


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _capture(inputs: StaticInputs, body: _Graph, device: torch.device, pool: list[Any]) -> _Graph:
    """`pool` is empty for the first graph of those that share their memory."""
    stream, graph = _capture_stream(device), torch.cuda.CUDAGraph()
    if not pool:
        pool.append(torch.cuda.graph_pool_handle())
        torch.cuda.empty_cache()  # A capture cannot take over what the allocator has cached.
    stream.wait_stream(torch.cuda.current_stream(device))
    before = torch.cuda.get_sync_debug_mode()
    try:
        with torch.cuda.stream(stream), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            square = torch.zeros(16, 16, device=device)
            torch.addmm(square[0], square, square) @ square  # cuBLAS keeps its workspaces, which must not pin the pool.
            graph.capture_begin(pool[0], capture_error_mode="thread_local")
            try:
                torch.cuda.set_sync_debug_mode("error")  # A read by the host then raises before it spoils anything.
                inputs.allocate(device)
                body()
            finally:
                torch.cuda.set_sync_debug_mode(before)
                graph.capture_end()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        _reset_generator(stream)
        raise Unsuitable(NAME, f"a block cannot be captured ({summary(error)})") from error
    torch.cuda.current_stream(device).wait_stream(stream)
    return graph.replay


def _reset_generator(stream: torch.cuda.Stream) -> None:
    """After a capture has failed, every random draw raises until another capture has succeeded."""
    with suppress(RuntimeError), torch.cuda.stream(stream), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        graph.capture_end()


def _extent(tensor: Tensor) -> Tensor:
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((reach + 1 if tensor.numel() else 0,), (1,))


class _RegionCall:
    """One call of a region. A warm-up without graphs shows the shapes of what it returns."""

    def __init__(self, runner: "CudaGraphRunner", key: object, function: Any, is_weight: list[bool]) -> None:
        self._runner, self.key, self._function, self._is_weight = runner, key, function, is_weight
        self.outputs: list[Tensor] = []
        self._inputs: list[Any] = []
        self._results: list[Any] = []
        self.forward_graph: _Graph | None = None
        self.backward_graph: _Graph | None = None

    def warm_up(self, arguments: Sequence[Tensor]) -> Any:
        outputs = self._function(*arguments)
        if not all(type(output) is Tensor and output.layout is torch.strided for output in outputs):
            raise Unsuitable(NAME, "a block returns something other than plain tensors")
        self.outputs = [torch.empty_like(t, device="meta").requires_grad_(t.requires_grad) for t in outputs]
        return outputs

    def capture_forward(self, arguments: Sequence[Tensor]) -> None:
        self._static_inputs = StaticInputs(self._activation_memory(arguments))
        self._static_outputs = StaticOutputs(self.outputs)
        self._requires_grad = [argument.requires_grad for argument in arguments]
        weights = [a.detach() if weight else None for a, weight in zip(arguments, self._is_weight, strict=True)]
        layouts = [(argument.shape, argument.stride()) for argument in arguments]
        self._metas = [torch.empty_like(argument, device="meta") for argument in arguments]

        def body() -> None:
            fresh = self._static_inputs.take()
            memory = iter(fresh)
            inputs = [next(memory).as_strided(*at) if w is None else w for w, at in zip(weights, layouts, strict=True)]
            self._inputs = [t.requires_grad_(need) for t, need in zip(inputs, self._requires_grad, strict=True)]
            with torch.enable_grad():
                results = list(self._function(*self._inputs))
                # The next region has its own copy of each, so only its edge in the autograd graph is kept.
                self._results = [get_gradient_edge(result) if result.requires_grad else None for result in results]
            if any(map(_torch.version, fresh)):
                raise Unsuitable(NAME, "a block changes its input in place")
            self._static_outputs.put(results)

        self.forward_graph = self._runner.capture(self, self._static_inputs, body)

    def _activation_memory(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The memory under each, gaps and all, since compiled code expects the strides that it was made for."""
        return [_extent(argument) for argument, weight in zip(arguments, self._is_weight, strict=True) if not weight]

    def forward(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        assert self.forward_graph is not None
        self._static_inputs.put(self._activation_memory(arguments))
        self.forward_graph()
        return self._static_outputs.take()

    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        given = [at for at, grad in enumerate(grads) if grad is not None]
        present: Any = [grads[at] for at in given]
        if self.backward_graph is None:
            self._capture_backward(given)
        if given != self._given:
            raise Unsuitable(NAME, "other outputs of a block get a gradient than at its capture")
        assert self.backward_graph is not None
        self._static_grads.put(present)
        self.backward_graph()
        # A weight's gradient lives on, and must not keep an activation's alive with it.
        found = dict(zip(self._trained, self._weight_grads.take() + self._activation_grads.take(), strict=True))
        return [found[at] if at in self._used else None for at in range(len(self._requires_grad))]

    def _capture_backward(self, given: list[int]) -> None:
        self._given, self._static_grads = given, StaticInputs([self.outputs[at] for at in given])
        needed = [at for at, need in enumerate(self._requires_grad) if need]
        weights = [at for at in needed if self._is_weight[at]]
        activations = [at for at in needed if not self._is_weight[at]]
        self._trained = weights + activations
        self._weight_grads = PackedOutputs([self._metas[at] for at in weights])
        self._activation_grads = StaticOutputs([self._metas[at] for at in activations])

        def body() -> None:
            inputs, results = [self._inputs[at] for at in self._trained], [self._results[at] for at in given]
            self._inputs = self._results = []  # Later graphs reuse their memory.
            grads = torch.autograd.grad(results, inputs, self._static_grads.take(), allow_unused=True)
            filled = [like if grad is None else grad for grad, like in zip(grads, inputs, strict=True)]
            self._activation_grads.put(filled[len(weights) :])
            self._weight_grads.put(filled[: len(weights)])
            self._used = {at for at, grad in zip(self._trained, grads, strict=True) if grad is not None}

        self.backward_graph = self._runner.capture(self, self._static_grads, body)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _RegionCall, *arguments: Tensor) -> tuple[Tensor, ...]:
        outputs = call.forward(arguments)
        ctx.call = call
        ctx.set_materialize_grads(False)
        constants = (output for output, meta in zip(outputs, call.outputs, strict=True) if not meta.requires_grad)
        ctx.mark_non_differentiable(*constants)
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, ctx.call = ctx.call, None
        if call is None:
            raise Unsuitable(NAME, "the backward pass runs twice")
        with _torch.unobserved():
            return None, *call.backward(grads)


class CudaGraphRunner:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._calls: list[_RegionCall] = []
        self._weight_ids: set[int] = set()
        self._pool: list[Any] = []
        self._position = self._passes = self._wasted = 0
        self._diverged = False

    def close(self) -> None:
        for call in self._calls:
            vars(call).clear()  # A call and its closures refer to each other.
        self._calls, self._pool, self._passes, self._diverged = [], [], 0, False

    def capture(self, call: _RegionCall, inputs: StaticInputs, body: _Graph) -> _Graph:
        """A graph that runs before older ones must not take the memory in which their saved tensors wait."""
        late = any(earlier.backward_graph for earlier in self._calls[: self._calls.index(call)])
        return _capture(inputs, body, self._device, [] if late else self._pool)

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        if self._diverged:
            self._restart()
        self._position = 0
        yield
        self._diverged |= self._position != len(self._calls)
        self._passes += 1

    def _restart(self) -> None:
        self._wasted = self._wasted + 1 if self._passes < _WORTHWHILE else 0
        self.close()
        if self._wasted >= _MOST_WASTED:
            raise Unsuitable(NAME, "the blocks run in other shapes or in another order from pass to pass")

    def run(self, function: Callable[..., Any], arguments: Sequence[Tensor], capturable: bool) -> Any:
        if not capturable:
            raise Unsuitable(NAME, "a block depends on a shape or a number that changes, or on the host")
        if self._diverged:
            return function(*arguments)
        if not self._calls:
            self._weight_ids = {id(tensor) for tensor in (*self._model.parameters(), *self._model.buffers())}
        is_weight = [id(argument) in self._weight_ids for argument in arguments]
        key = function, [a.data_ptr() if own else a.requires_grad for a, own in zip(arguments, is_weight, strict=True)]
        if self._passes and (self._position == len(self._calls) or self._calls[self._position].key != key):
            if self._position:
                self._diverged = True
                return function(*arguments)
            self._restart()  # Nothing of this pass is in the pool yet, so it can make room.
        self._position += 1
        if not self._passes:
            self._calls.append(_RegionCall(self, key, function, is_weight))
            return self._calls[-1].warm_up(arguments)
        call = self._calls[self._position - 1]
        if call.forward_graph is None:
            call.capture_forward(arguments)
        return _Replay.apply(call, *arguments)
