"""Adam's update on the CPU, for a share of the state that lives there. The link then carries 6 bytes a weight, not 20.

torch's fused Adam wants fp32 weights and gradients, and converting them would take longer than the update.
"""

import ctypes
import logging
import math
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch, kernels
from lean_trainer._core.memory.host import pinned_like
from lean_trainer._core.memory.link import link_of
from lean_trainer._core.optimizers import adam_coefficients
from lean_trainer._optim.layout import Part

_SOURCE = """
#include <math.h>
#include <stdint.h>

typedef union { uint32_t bits; float value; } word;

#define ADAM(name, type, shift) \\
void name(uint16_t *restrict weights, int16_t *restrict master, const type *restrict grads, float *restrict first, \\
          float *restrict second, int64_t count, int threads, float factor, float shrink, float decay, float rest1, \\
          float rest2, float eps, float rate, float correction) { \\
    _Pragma("omp parallel for simd num_threads(threads) schedule(simd: dynamic, 32768)") \\
    for (int64_t at = 0; at < count; at++) { \\
        uint32_t high = (uint32_t) weights[at] << 16, is_zero = !(high << 1); \\
        float weight = (word) {.bits = (high + master[at]) & (is_zero - 1)}.value; \\
        float grad = (word) {.bits = (uint32_t) grads[at] << shift}.value * factor + decay * weight; \\
        float mean = first[at] += (grad - first[at]) * rest1; \\
        float square = second[at] += (grad * grad - second[at]) * rest2; \\
        uint32_t bits = (word) {.value = weight * shrink - rate * mean / (sqrtf(square) * correction + eps)}.bits; \\
        master[at] = (int16_t) bits; \\
        weights[at] = (bits - (int16_t) bits) >> 16; \\
    } \\
}

ADAM(bfloat16, uint16_t, 16)
ADAM(float32, uint32_t, 0)
"""
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-shared", "-fPIC")
#: For each thread, more than its share of any cache.
_TIMED_ELEMENTS = 1 << 21
#: The CPU may fall this far behind, which is a few layers of a large model.
_BUFFERED_ELEMENTS = 1 << 28


@cache
def _kernels() -> dict[torch.dtype, Callable[..., None]]:
    """One for each dtype of gradient, or none if they cannot be built."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "adam.so"))
            command = [kernels.c_compiler() or "cc", *_FLAGS, "-x", "c", "-", "-o", path]
            subprocess.run(command, input=_SOURCE, text=True, capture_output=True, check=True)
            library = ctypes.CDLL(path)
    except (OSError, subprocess.CalledProcessError) as error:
        logging.getLogger("lean_trainer").debug("no Adam kernel for the CPU: %s", getattr(error, "stderr", error))
        return {}
    found: dict[torch.dtype, Any] = {torch.bfloat16: library.bfloat16, torch.float32: library.float32}
    for kernel in found.values():
        kernel.argtypes = [*[ctypes.c_void_p] * 5, ctypes.c_int64, ctypes.c_int, *[ctypes.c_float] * 8]
        kernel.restype = None
    return found


def _threads() -> int:
    """Of many, two are left to launch kernels."""
    return max(min(torch.get_num_threads(), 4), torch.get_num_threads() - 2)


def adam(state: Sequence[Tensor], coefficients: Sequence[float], weight: Tensor, grad: Tensor, factor: float) -> None:
    """For a bf16 weight. Its `state` is 16 master bits and both moments. All tensors have one dense layout."""
    addresses = (tensor.data_ptr() for tensor in (weight, state[0], grad, *state[1:]))
    _kernels()[grad.dtype](*addresses, weight.numel(), _threads(), factor, *coefficients)


@cache
def elements_per_second() -> float:
    """0 if there is no kernel."""
    if not _kernels():
        return 0.0
    count, best = _TIMED_ELEMENTS * _threads(), math.inf
    coefficients = adam_coefficients(torch.optim.AdamW([torch.empty(0)]).defaults, 1)
    with _torch.unobserved():
        dtypes = torch.bfloat16, torch.bfloat16, torch.int16, torch.float32, torch.float32
        weight, grad, *state = (torch.ones(count, dtype=dtype, device="cpu") for dtype in dtypes)
    for _ in range(4):
        start = time.perf_counter()
        adam(state, coefficients, weight, grad, 1.0)
        best = min(best, time.perf_counter() - start)
    return count / best


def buffer_shape(parts: Collection[Part]) -> tuple[int, int]:
    """How many buffers the parts take turns in, and the elements of each."""
    longest = max((part.elements for part in parts), default=1)
    return min(len(parts), max(2, _BUFFERED_ELEMENTS // longest)), longest


@dataclass
class _Buffer:
    """Page-locked room for a part's weight and gradient, and the last update that has used it."""

    flat: dict[str, Tensor] = field(default_factory=dict)
    update: Future[Any] | None = None


class CpuUpdates:
    """A thread updates each part once its gradient has arrived, while this one goes on launching kernels.

    A weight that lives on the GPU travels with its gradient, since the passes may have written to it.
    """

    def __init__(self, parts: Collection[Part], offloaded: dict[Tensor, Tensor], device: torch.device) -> None:
        self._link, self._offloaded = link_of(device, "cpu update"), offloaded
        self._resident = {part.parameter for part in parts if part.parameter not in offloaded}
        count, self._elements = buffer_shape(parts)
        self._buffers = deque(_Buffer() for _ in range(count))
        factors = pinned_like(torch.empty(len(parts), dtype=torch.float32, device="meta"))
        self._factors = dict(zip(parts, factors, strict=True))
        self._worker = ThreadPoolExecutor(1, initializer=torch.get_device_module(device).set_device, initargs=(device,))
        self._pending: list[Future[Any]] = []

    def reserve(self, *, in_backward: bool) -> None:
        """Makes the buffers before anything changes. After backward, an offloaded weight's gradient is on the host."""
        dtypes = [p.grad.dtype for p in self._resident if p.grad is not None] + [torch.bfloat16] * in_backward
        widest = max(dtypes, key=lambda dtype: dtype.itemsize, default=None)
        for buffer in self._buffers:
            if self._resident:
                self._flat(buffer, "weight", torch.bfloat16)
            if widest:
                self._flat(buffer, "grad", widest)

    def _flat(self, buffer: _Buffer, name: str, dtype: torch.dtype) -> Tensor:
        if name not in buffer.flat or buffer.flat[name].element_size() < dtype.itemsize:
            buffer.flat[name] = pinned_like(torch.empty(self._elements, dtype=dtype, device="meta"))
        return buffer.flat[name]

    def submit(self, part: Part, grad: Tensor, factor: Tensor, update: Callable[[Tensor, Tensor, float], None]) -> Any:
        """`update` gets the weight, the gradient and its factor. Those two must live until the returned event."""
        link, buffer, is_resident = self._link, self._buffers[0], part.parameter in self._resident
        stored = weight = part.of(part.parameter.data if is_resident else self._offloaded[part.parameter])

        def buffered(name: str, dtype: torch.dtype) -> Tensor:
            return self._flat(buffer, name, dtype).view(dtype).as_strided(stored.shape, stored.stride())

        if buffer.update and (returned := buffer.update.result()):  # Waits if the CPU is a whole round behind.
            link.outbound.wait_event(returned)
        pairs, ready = [(self._factors[part], factor.reshape(()))], link.mark(link.main)
        if is_resident:
            pairs.append((weight := buffered("weight", stored.dtype), stored))
        if is_resident or not grad.is_cpu or grad.stride() != stored.stride():
            if grad.is_cpu:  # The host copies it at once, and it may still be on its way there.
                ready.synchronize()
            pairs.append((buffered("grad", grad.dtype), grad))
            grad = pairs[-1][0]
        arrived = link.copy(link.outbound, pairs, after=ready)

        def work() -> Any:
            arrived.synchronize()
            if math.isnan(value := self._factors[part].item()):
                return None
            update(weight, grad, value)
            return link.copy(link.inbound, [(stored, weight)], after=None) if is_resident else None

        buffer.update = self._worker.submit(work)
        self._pending.append(buffer.update)
        self._buffers.rotate(-1)
        return arrived

    def end(self) -> None:
        pending, self._pending = self._pending, []
        for buffer in self._buffers:
            buffer.update = None
        try:
            wait(pending)
        finally:  # Ctrl-C must not leave the thread writing to the weights.
            wait(pending)
            self._link.main.wait_stream(self._link.inbound)
        for future in pending:
            future.result()

    def close(self) -> None:
        self._worker.shutdown()
