"""Spells functions and operators in terms that can be tiled. Everything here runs on proxies."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.guards import named_arguments
from lean_trainer._core.tensors import full_dtype
from lean_trainer._step.lazy import primitives
from lean_trainer._step.lazy.axes import span_of
from lean_trainer._step.lazy.recording import Proxy, Unrecordable
from lean_trainer._step.lazy.rules import POINTWISE_LOSSES

_aten = torch.ops.aten
_MEAN = 1  # torch's code for that reduction.
#: Reductions that can be done in two stages, each with its first. Extremes would share a tie's gradient differently.
_STAGED = {"sum": _aten.sum.dim_IntList, "mean": _aten.sum.dim_IntList}
_STAGED_WITHOUT_GRADIENT = {
    "max": _aten.amax.default, "amax": _aten.amax.default, "min": _aten.amin.default, "amin": _aten.amin.default,
    "any": _aten.any.dims, "all": _aten.all.dims,
}  # fmt: skip


def _autocast_dtype(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    is_cast = torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype is not torch.float64
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def _linear(input: Proxy, weight: Proxy, bias: Proxy | None = None) -> Any:
    dtypes = {_autocast_dtype(tensor) for tensor in (input, weight, bias) if tensor is not None}
    if len(dtypes) > 1 or weight.ndim != 2 or (bias is not None and bias.ndim != 1) or input.is_complex():
        raise Unrecordable
    return input.recording.record(primitives.linear, input, weight, bias, dtypes.pop())


def _attention(
    query: Proxy,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **more: Any,
) -> Any:
    tensors = [None if t is None else t.to(_autocast_dtype(t)) for t in (query, key, value, attn_mask)]
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "enable_gqa": False} | more
    return query.recording.record(primitives.attention, *tensors, kernels=tuple(_torch.attention_kernels()), **options)


def _dropout(input: Proxy, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not (training and p):
        return input
    dropped = input.recording.record(primitives.dropout, input, p)
    return input.copy_(dropped) if inplace else dropped


def _batch_norm(input: Proxy, mean: Any, variance: Any, *, training: bool, eps: float, **more: Any) -> Any:
    if training:
        raise Unrecordable
    return input.recording.record(
        primitives.frozen_batch_norm, input, mean, variance, more["weight"], more["bias"], eps
    )


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
    F.dropout: _dropout,
    F.batch_norm: _batch_norm,
}


def rewrite(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An operator's result by way of others, or None."""
    if not (args and isinstance(first := args[0], Proxy)):
        return None
    name, named = _torch.op_name(op), _torch.op_defaults(op) | named_arguments(op, tuple(args), kwargs)
    if name.startswith("_scaled_dot_product_") and "attention" in name:  # As inside `nn.MultiheadAttention`.
        mask, grouped = named.get("attn_mask", named.get("attn_bias")), args[0].shape[1] != args[1].shape[1]
        output = _attention(
            first,
            args[1],
            args[2],
            mask,
            named["dropout_p"],
            named["is_causal"],
            scale=named["scale"],
            enable_gqa=grouped,
        )
        return output, *_torch.op_blank_results(op)[1:]
    if name in POINTWISE_LOSSES and named["reduction"]:
        each = op(*list((named | {"reduction": 0}).values()))
        return each.mean() if named["reduction"] == _MEAN else each.sum()
    if not first.handle.value.cuts:
        return None
    if name in ("split", "split_with_sizes", "unbind"):
        return _parts(first, named["dim"], named.get("split_sizes", named.get("split_size")))
    if name == "index":
        return _index(first, named["indices"])
    if name in _STAGED or (name in _STAGED_WITHOUT_GRADIENT and not first.handle.value.requires_grad):
        returns_indices = name in ("max", "min") and len(named) > 1
        return None if returns_indices else _in_stages(op, first, named)
    return None


def _parts(tensor: Proxy, dim: int, sizes: int | list[int] | None) -> list[Tensor]:
    length = tensor.shape[dim]
    if sizes is None:
        return [tensor.select(dim, at) for at in range(length)]
    ends = [*range(0, length, sizes), length] if isinstance(sizes, int) else [0, *accumulate(sizes)]
    if ends[-1] != length:
        raise Unrecordable
    return [_aten.slice.Tensor(tensor, dim, start, end) for start, end in pairwise(ends)]


def _index(tensor: Proxy, indices: Sequence[Any]) -> Tensor | None:
    """Masks become indices, and `logits[rows, labels]` becomes a `gather` from those rows."""
    plain: list[Any] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            plain.append(index)
        elif getattr(index, "picks", None) and index.shape == tensor.shape[len(plain) : len(plain) + index.ndim]:
            plain += index.picks
        else:
            raise Unrecordable
    if any(a is not b for a, b in zip(plain, indices, strict=False)):
        return _aten.index.Tensor(tensor, plain)
    if len(plain) < max(2, tensor.ndim) or any(index is None for index in plain):
        return None
    shape = torch.broadcast_shapes(*(index.shape for index in plain))
    *rows, last = (index.expand(shape) for index in plain)
    if last.numel() * tensor.shape[-1] > tensor.numel():
        return None
    last = torch.where(last < 0, last + tensor.shape[-1], last).to(torch.int64)
    picked: Tensor = _aten.index.Tensor(tensor, rows).gather(-1, last.unsqueeze(-1)).squeeze(-1)
    return picked


def _in_stages(op: Any, tensor: Proxy, named: dict[str, Any]) -> Tensor | None:
    """A reduction over every axis that could be tiled is first done over the other dimensions."""
    value, name, given = tensor.handle.value, _torch.op_name(op), named.get("dim")
    dims = {dim % tensor.ndim for dim in ([given] if isinstance(given, int) else given or range(tensor.ndim))}
    spans = [span_of(value.shape, axis) for axis in sorted(value.cuts, key=lambda axis: -axis.length)]
    tiled = [set(span.dims(value.shape)) for span in spans if span]
    first = sorted(dim for dim in dims - tiled[0] if value.shape[dim] > 1) if tiled else []
    if not first or any(dims.isdisjoint(each) for each in tiled):
        return None
    if name not in _STAGED or (name == "sum" and not tensor.is_floating_point()):
        partial = (_STAGED | _STAGED_WITHOUT_GRADIENT)[name](tensor, first, True)
        return op(partial, **{key: each for key, each in named.items() if key != "self"})
    dtype, keepdim = named.get("dtype") or tensor.dtype, bool(named.get("keepdim"))
    partial = _aten.sum.dim_IntList(tensor, first, True, dtype=full_dtype(dtype))
    total: Tensor = _aten.sum.dim_IntList(partial, sorted(dims), keepdim) if given else _aten.sum.default(partial)
    # A mean of means would have another count in the graph, and batches are weighted by that.
    return (total / prod(value.shape[dim] for dim in dims) if name == "mean" else total).to(dtype)
