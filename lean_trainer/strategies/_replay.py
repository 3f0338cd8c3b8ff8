"""Captures and replays the forward and the backward of each region as two CUDA graphs.

What is captured is a traced graph: a function of its tensors alone, whose guards have just passed. All graphs
share one pool of memory, so they are replayed only while the calls come in the order of their capture.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lean_trainer import _torch
from lean_trainer._errors import Unsuitable, summary
from lean_trainer.strategies._docks import Bundle, Inlet, Outlet

NAME = "cuda_graph"
#: A capture repays itself after about this many passes. After three that have not, the strategy is dropped.
_WORTHWHILE, _MOST_WASTED = 8, 3


def is_capturable(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether nothing in the graph is a number or a tensor on the host."""
    values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
    places = {value.device for value in values if isinstance(value, Tensor)}
    symbolic = any(isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) for value in values)
    return len(places) == 1 and not symbolic and all(isinstance(value, Tensor) for value in inputs)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _capture(inlet: Inlet, body: Callable[[], None], device: torch.device, pool: list[Any]) -> Callable[[], None]:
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
                inlet.allocate(device)
                body()
            finally:
                torch.cuda.set_sync_debug_mode(before)
                graph.capture_end()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        _revive_generator(stream)
        raise Unsuitable(NAME, f"a block cannot be captured ({summary(error)})") from error
    torch.cuda.current_stream(device).wait_stream(stream)
    return graph.replay


def _revive_generator(stream: torch.cuda.Stream) -> None:
    """After a capture has broken off, every random draw raises until one has ended well."""
    with suppress(RuntimeError), torch.cuda.stream(stream), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        graph.capture_end()


def _extent(tensor: Tensor) -> Tensor:
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((reach + 1 if tensor.numel() else 0,), (1,))


class _Site:
    """One call of a region. A rehearsal without graphs shows the shapes of what it returns."""

    def __init__(self, key: object, function: Callable[..., Any], fixed: list[bool]) -> None:
        self.key, self.function, self._fixed = key, function, fixed
        self.outputs: list[Tensor] = []
        self._inputs: list[Any] = []
        self._results: list[Any] = []
        self.forward_graph: Callable[[], None] | None = None
        self.backward_graph: Callable[[], None] | None = None

    def rehearse(self, arguments: Sequence[Tensor]) -> Any:
        outputs = self.function(*arguments)
        if not all(type(output) is Tensor and output.layout is torch.strided for output in outputs):
            raise Unsuitable(NAME, "a block returns something else than plain tensors")
        self.outputs = [torch.empty_like(t, device="meta").requires_grad_(t.requires_grad) for t in outputs]
        return outputs

    def capture_forward(self, arguments: Sequence[Tensor], owner: "Replayer") -> None:
        self._owner = owner
        self._inlet, self._outlet = Inlet(self._moving(arguments)), Outlet(self.outputs)
        self._needs = [argument.requires_grad for argument in arguments]
        weights = [a.detach() if fixed else None for a, fixed in zip(arguments, self._fixed, strict=True)]
        layouts = [(argument.shape, argument.stride()) for argument in arguments]
        self._likes = [torch.empty_like(argument, device="meta") for argument in arguments]

        def body() -> None:
            fresh = self._inlet.take()
            moving = iter(fresh)
            inputs = [next(moving).as_strided(*at) if w is None else w for w, at in zip(weights, layouts, strict=True)]
            self._inputs = [tensor.requires_grad_(need) for tensor, need in zip(inputs, self._needs, strict=True)]
            with torch.enable_grad():
                results = list(self.function(*self._inputs))
                # The next region has its own copy of each, so only the way back is kept.
                self._results = [get_gradient_edge(result) if result.requires_grad else None for result in results]
            if any(map(_torch.version, fresh)):
                raise Unsuitable(NAME, "a block changes its input in place")
            self._outlet.put(results)

        self.forward_graph = owner.capture(self, self._inlet, body)

    def _moving(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The memory under each, gaps and all, since compiled code expects the strides that it was made for."""
        return [_extent(argument) for argument, fixed in zip(arguments, self._fixed, strict=True) if not fixed]

    def forward(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        assert self.forward_graph is not None
        self._inlet.put(self._moving(arguments))
        self.forward_graph()
        return self._outlet.take()

    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        given = [at for at, grad in enumerate(grads) if grad is not None]
        present: Any = [grads[at] for at in given]
        if self.backward_graph is None:
            self._capture_backward(given)
        if given != self._given:
            raise Unsuitable(NAME, "other outputs of a block get a gradient than at its capture")
        assert self.backward_graph is not None
        self._grad_inlet.put(present)
        self.backward_graph()
        # A weight's gradient lives on, and must not keep an activation's alive with it.
        found = dict(zip(self._trained, [*self._weights.take(), *self._activations.take()], strict=True))
        return [found[at] if at in self._used else None for at in range(len(self._needs))]

    def _capture_backward(self, given: list[int]) -> None:
        self._given = given
        self._grad_inlet = Inlet([self.outputs[at] for at in given])
        needed = [at for at, need in enumerate(self._needs) if need]
        weights, activations = ([at for at in needed if self._fixed[at] is own] for own in (True, False))
        self._trained = weights + activations
        self._weights = Bundle([self._likes[at] for at in weights])
        self._activations = Outlet([self._likes[at] for at in activations])

        def body() -> None:
            inputs, results = [self._inputs[at] for at in self._trained], [self._results[at] for at in given]
            self._inputs = self._results = []  # Later graphs reuse their memory.
            grads = torch.autograd.grad(results, inputs, self._grad_inlet.take(), allow_unused=True)
            filled = [like if grad is None else grad for grad, like in zip(grads, inputs, strict=True)]
            self._activations.put(filled[len(weights) :])
            self._weights.put(filled[: len(weights)])
            self._used = {at for at, grad in zip(self._trained, grads, strict=True) if grad is not None}

        self.backward_graph = self._owner.capture(self, self._grad_inlet, body)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, site: _Site, *arguments: Tensor) -> tuple[Tensor, ...]:
        outputs = site.forward(arguments)
        ctx.site = site
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(t for t, like in zip(outputs, site.outputs, strict=True) if not like.requires_grad)
        )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        site, ctx.site = ctx.site, None
        if site is None:
            raise Unsuitable(NAME, "the backward pass runs twice")
        with _torch.unobserved():
            return None, *site.backward(grads)


class Replayer:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._sites: list[_Site] = []
        self._own: set[int] = set()
        self._pool: list[Any] = []
        self._position = self._passes = self._wasted = 0
        self._strayed = False

    def close(self) -> None:
        for site in self._sites:
            vars(site).clear()  # A site and its closures refer to each other.
        self._sites, self._pool, self._passes, self._strayed = [], [], 0, False

    def capture(self, site: _Site, inlet: Inlet, body: Callable[[], None]) -> Callable[[], None]:
        """A graph that runs before older ones must not take the memory in which their saved tensors wait."""
        late = any(earlier.backward_graph for earlier in self._sites[: self._sites.index(site)])
        return _capture(inlet, body, self._device, [] if late else self._pool)

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        if self._strayed:
            self._start_anew()
        self._position = 0
        yield
        self._strayed |= self._position != len(self._sites)
        self._passes += 1

    def _start_anew(self) -> None:
        self._wasted = self._wasted + 1 if self._passes < _WORTHWHILE else 0
        self.close()
        if self._wasted >= _MOST_WASTED:
            raise Unsuitable(NAME, "the blocks run in other shapes or in another order from pass to pass")

    def run(self, function: Callable[..., Any], arguments: Sequence[Tensor], capturable: bool) -> Any:
        if not capturable:
            raise Unsuitable(NAME, "a block depends on a shape or a number that changes, or on the host")
        if self._strayed:
            return function(*arguments)
        if not self._sites:
            self._own = {id(tensor) for tensor in (*self._model.parameters(), *self._model.buffers())}
        fixed = [id(argument) in self._own for argument in arguments]
        key = function, [a.data_ptr() if own else a.requires_grad for a, own in zip(arguments, fixed, strict=True)]
        if self._passes and (self._position == len(self._sites) or self._sites[self._position].key != key):
            if self._position:
                self._strayed = True
                return function(*arguments)
            self._start_anew()  # Nothing of this pass is in the pool yet, so it can make room.
        self._position += 1
        if not self._passes:
            self._sites.append(_Site(key, function, fixed))
            return self._sites[-1].rehearse(arguments)
        site = self._sites[self._position - 1]
        if site.forward_graph is None:
            site.capture_forward(arguments, self)
        return _Replayed.apply(site, *arguments)
