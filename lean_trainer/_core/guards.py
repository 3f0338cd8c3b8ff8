"""Dispatch modes that watch a pass or make a trial harmless, and a cheap comparison of two outputs."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch, rng
from lean_trainer._core.memory.storages import storage_ids, tensors_in
from lean_trainer._core.patching import Switch
from lean_trainer._core.tensors import needs_no_value

# These write their running statistics without saying so in their schema.
_UNDECLARED_WRITES = ("running_mean", "running_var")

#: On during work that the library knows to treat each row alone, however it loops over them.
known_row_wise = Switch()
#: On while a weight is copied to the GPU, which is no part of the model's own work.
fetching_weights = Switch()


class _Repetition:
    """How many calls each operator stands for, where a trial runs only some tiles of a loop."""

    times = 1.0

    @contextmanager
    def of(self, times: float) -> Iterator[None]:
        before, self.times = self.times, times
        try:
            yield
        finally:
            self.times = before


repetition = _Repetition()


class RowObserver(_torch.DispatchMode):
    """Follows the batch's rows through a pass. It is shown lazy operators on the meta device, at their full shapes."""

    def stand_in(self, original: Tensor, other: Tensor) -> None:
        """From now on `other` has the history of `original`."""
        raise NotImplementedError


def row_observer() -> RowObserver | None:
    return next((mode for mode in _torch.dispatch_modes() if isinstance(mode, RowObserver)), None)


def reads_values(op: Any) -> bool:
    name = _torch.op_name(op)
    return not (getattr(op, "is_view", False) or name.startswith("new_") or name.endswith("_like"))


class BeforeEachOperator(_torch.DispatchMode):
    supports_higher_order_operators = True  # A compiled backward pass replays random draws with one.

    def __init__(self, check: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if hasattr(op, "is_view"):
            self._check(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


@lru_cache(maxsize=4096)
def works_in_place(func: Callable[..., Any]) -> bool:
    """For a function that `__torch_function__` is given."""
    name = getattr(func, "__name__", "")
    augmented = name.startswith("__i") and hasattr(operator, name) and name not in ("__index__", "__invert__")
    return augmented or name == "__setitem__" or (name.endswith("_") and name[-2] != "_" and not needs_no_value(func))


@cache
def _only_reads(op: Any) -> bool:
    """Whether an operator changes no tensor and no generator, whatever its arguments."""
    return not any(writes or name in ("training", "generator") for name, writes in _torch.op_parameters(op))


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for (name, _), value in zip(_torch.op_parameters(op), args, strict=False)} | kwargs


def is_repeatable_attention(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is a fused attention's forward pass that draws no random numbers."""
    name = _torch.op_name(op)
    is_forward = name.startswith("_scaled_dot_product") and not name.endswith("backward")
    return is_forward and not named_arguments(op, args, kwargs).get("dropout_p")


def written_tensors(op: Any, named: dict[str, Any]) -> list[Tensor]:
    names = [name for name, writes in _torch.op_parameters(op) if writes]
    if named.get("training") and "backward" not in _torch.op_name(op):
        names += _UNDECLARED_WRITES
    return list(tensors_in([named.get(name) for name in names]))


class WriteGuard(_torch.DispatchMode):
    """Copies a watched tensor, or any explicit generator, just before it first changes.

    There may be no room for a copy of the weights, and few of them are ever written in a forward pass.
    """

    supports_higher_order_operators = True

    def __init__(self, watched: Sequence[Mapping[int, list[Tensor]]]) -> None:
        """`watched` has tensors by their storage."""
        super().__init__()
        self._watched = watched
        self._copied: set[int] = set()
        #: Each tensor that has been written to, with its data and a copy of that.
        self.written: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self.generators: dict[int, torch.Generator] = {}
        self._states: dict[int, torch.Generator] = {}

    def restore(self) -> None:
        for data, before in self.written.values():
            data.copy_(before)
        for key, generator in self.generators.items():
            rng.set_state(generator, self._states[key])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(op, "is_view") or _only_reads(op):
            return op(*args, **(kwargs or {}))
        named = named_arguments(op, args, kwargs or {})
        for key in storage_ids(written_tensors(op, named)) - self._copied:
            for tensor in (tensor for each in self._watched for tensor in each.get(key, ())):
                self.written.setdefault(tensor, (tensor.data, tensor.data.clone()))
                self._copied.add(key)
        generator = named.get("generator")
        if generator is not None and (key := _torch.generator_id(generator)) not in self._states:
            self.generators[key], self._states[key] = generator, generator.clone_state()
        return op(*args, **(kwargs or {}))


class IndexGuard(_torch.DispatchMode):
    """Checks indices on the host. A batch split on the wrong axis must raise, not poison the CUDA context."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _torch.op_name(op)
        if name.startswith(("index", "_index", "gather", "scatter", "embedding", "nll_loss")):
            for index, size in _indices(name, named_arguments(op, args, kwargs or {})):
                if index.is_cuda and index.numel():
                    low, high = (int(end) for end in index.aminmax())  # Waits for the device.
                    if high >= size or low < (-size if "index" in name else 0):
                        bad = high if high >= size else low
                        raise IndexError(f"{name}: index {bad} is out of range for a size of {size}.")
        return op(*args, **(kwargs or {}))


def _indices(name: str, named: dict[str, Any]) -> list[tuple[Tensor, int]]:
    if name in ("embedding", "embedding_renorm_"):
        return [(named["indices"], len(next(iter(named.values()))))]
    source = named.get("self")
    if "backward" in name or not isinstance(source, Tensor) or not source.ndim:
        return []
    if name.startswith("nll_loss"):
        target = named["target"]
        return [(target.masked_fill(target == named["ignore_index"], 0), source.shape[min(1, source.ndim - 1)])]
    if "index" in named:
        return [(named["index"], source.shape[named["dim"]])]
    found, dim = [], 0
    for index in named.get("indices", ()):
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            found.append((index, source.shape[dim]))
        dim += index.ndim if is_mask else 1
    return found


def sample_of(output: Any, count: int) -> list[Tensor]:
    """Evenly spread elements of each output, without a copy of the whole."""
    samples = []
    for tensor in tensors_in(output):
        if type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested and tensor.numel():
            places = torch.arange(0, tensor.numel(), (tensor.numel() // count) | 1, device=tensor.device)
            samples.append(tensor.detach().take(places))
    return samples


def agree(first: list[Tensor], second: list[Tensor]) -> bool:
    """Equal but for the order of atomic additions."""

    def close(a: Tensor, b: Tensor) -> bool:
        if torch.equal(a, b):
            return True
        if a.shape != b.shape or not (a.is_floating_point() or a.is_complex()):
            return False
        a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
        return bool((a - b).abs().max() <= (0.05 if a.element_size() == 2 else 1e-4) * a.abs().max())

    return len(first) == len(second) and all(map(close, first, second))
