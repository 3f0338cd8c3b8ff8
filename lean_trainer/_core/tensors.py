"""Formats of tensors, and slices of them that are small enough to work on. The slice None is the whole tensor."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core.trees import map_leaves

HOST = torch.device("cpu")
SIXTEEN_BITS = (torch.float16, torch.bfloat16)
#: A conversion works through a tensor in about this many slices, to keep its temporaries small.
CONVERSION_SLICES = 8
#: Smaller slices would cost more in launches than they save in memory.
FEWEST_ELEMENTS = {"cpu": 1 << 8, "cuda": 1 << 20}
_MOST_ELEMENTS, _SMALL_FOR_A_GPU = 1 << 21, 1 << 22
#: What a placeholder answers itself.
_METADATA = frozenset({
    "shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad", "grad_fn", "is_leaf", "is_cuda", "is_cpu",
    "is_meta", "is_sparse", "is_nested", "is_quantized", "_version", "nbytes", "itemsize", "size", "dim", "numel",
    "nelement", "element_size", "is_floating_point", "is_complex", "is_inference", "get_device", "requires_grad_",
    "register_hook", "__len__", "__hash__",
})  # fmt: skip


def needs_no_value(func: Any) -> bool:
    """For a function that `__torch_function__` is given."""
    subject = getattr(func, "__self__", None) if getattr(func, "__name__", "") in ("__get__", "__set__") else func
    return getattr(subject, "__name__", "") in _METADATA


def graph_nodes(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """Each autograd node that a backward pass from these would reach, once."""
    seen: set[Any] = {None}
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            yield node


def graph_leaves(outputs: Sequence[Tensor]) -> set[Tensor]:
    """The tensors that would get a `grad` from it."""
    behind = {node.variable for node in graph_nodes(outputs) if hasattr(node, "variable")}
    return behind | {output for output in outputs if output.requires_grad and output.is_leaf}


def full_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in SIXTEEN_BITS else dtype


def upcast(value: Any) -> Any:
    return map_leaves(lambda t: t.float() if isinstance(t, Tensor) and t.dtype in SIXTEEN_BITS else t, value)


def slices(tensor: Tensor, device: torch.device = HOST) -> list[slice | None]:
    """Runs of rows that are small enough to work on in the room between two steps."""
    return runs_of(tensor, min(max(tensor.numel() // CONVERSION_SLICES, FEWEST_ELEMENTS[device.type]), _MOST_ELEMENTS))


def row_slices(tensor: Tensor) -> list[slice | None]:
    """Fewer and larger runs than `slices`, for work whose memory a plan counts."""
    if tensor.ndim < 2 or (tensor.is_cuda and tensor.numel() <= _SMALL_FOR_A_GPU):
        return [None]
    return runs_of(tensor, -(-len(tensor) // CONVERSION_SLICES) * tensor.shape[1:].numel())


def runs_of(tensor: Tensor, elements: int) -> list[slice | None]:
    """Runs of rows with at most that many elements, or of one row."""
    if tensor.numel() <= elements:
        return [None]
    rows = max(1, elements * len(tensor) // tensor.numel())
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)]
