"""Shows from shapes alone, whatever the values, whether the rows of a batch affect each other.

The same rows go through the forward pass once and twice over. A tensor with an entry for each row then
doubles. One that comes from the batch and stays the same size has pooled the rows, and must not flow
back into one that doubles. One that grows faster pairs rows up.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._guards import known_row_wise, named_arguments, written_tensors
from lean_trainer._memory.storages import new_storages, storage_ids, tensors_in

#: These mix the entries along an axis and keep its length.
_ALONG_AN_AXIS = frozenset(
    {
        "sort",
        "topk",
        "cumsum",
        "cumprod",
        "cummax",
        "cummin",
        "logcumsumexp",
        "_softmax",
        "_log_softmax",
        "roll",
        "flip",
    }
)
_HOST_READ = "item"
#: These pool rows into something that cannot be put together from the pieces' results.
_NOT_ADDITIVE = frozenset(
    {"max", "min", "amax", "amin", "median", "std", "var", "linalg_vector_norm", "logsumexp", "prod"}
)
_BOUNDS = frozenset({"clamp", "clamp_min", "clamp_max", "maximum", "minimum", "gt", "lt", "ge", "le"})
_CLAMPS = frozenset(
    {
        "clamp",
        "clamp_",
        "clamp_min",
        "clamp_min_",
        "maximum",
        "max",
        "where",
        "gt",
        "lt",
        "ge",
        "le",
        "eq",
        "ne",
        _HOST_READ,
    }
)


@dataclass
class Flow:
    """One operator that reads data from the batch."""

    name: str
    sources: tuple[int, ...]
    size: int
    axis_length: int
    #: The largest constant that it clamps to or compares with. One that it clamps to from above counts as infinite.
    bound: float = 0


class FlowRecorder(_torch.TorchDispatchMode):
    def __init__(self, batch: list[Tensor]) -> None:
        super().__init__()
        self.flows: list[Flow] = []
        #: For each storage that holds data from the batch, the flow that wrote it; -1 for the batch itself.
        self._writer = dict.fromkeys(storage_ids(batch), -1)
        #: For each that has been selected by its values, how many entries were.
        self._selected: dict[int, int] = {}
        #: By their numbers, whether the nodes of the graph have data from the batch.
        self.nodes: dict[int, bool] = {}

    def is_from_batch(self, tensor: Tensor) -> bool:
        return not self._writer.keys().isdisjoint(storage_ids(tensor))

    def selected_length(self, tensor: Tensor) -> int | None:
        return next((self._selected[key] for key in storage_ids(tensor) if key in self._selected), None)

    def _note_selection(self, op: Any, named: dict[str, Any], made: list[Tensor]) -> None:
        lengths = {self._selected[key] for key in storage_ids(named) if key in self._selected}
        masks = (
            [
                at
                for at, index in enumerate(named.get("indices") or ())
                if index is not None and index.dtype is torch.bool
            ]
            if _torch.op_name(op) == "index"
            else None
        )
        selects = bool(masks) if masks is not None else torch.Tag.dynamic_output_shape in op.tags
        for tensor in (tensor for tensor in made if tensor.ndim and not tensor.is_nested):
            kept = (
                [tensor.shape[min(masks[0] if masks else 0, tensor.ndim - 1)]] if selects else lengths & {*tensor.shape}
            )
            self._selected |= {key: length for key in storage_ids(tensor) for length in kept}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.is_view:
            return result
        name, named = _torch.op_name(op), named_arguments(op, args, kwargs or {})
        made = [tensor for tensor, _ in new_storages(op, (args, kwargs), result)]
        reads_values = not (name.endswith("_like") or name.startswith("new_"))
        sources = tuple(self._writer[key] for key in storage_ids(named) if key in self._writer and reads_values)
        outputs = made or written_tensors(op, named)
        for key in storage_ids(made):
            self._writer.pop(key, None)  # The address of a storage that has died.
            self._selected.pop(key, None)
        if torch.is_grad_enabled():
            self.nodes.setdefault(_torch.graph_nodes_made() - 1, bool(sources))
        if sources:
            self._note_selection(op, named, made)
        if sources and known_row_wise.on:
            self._writer |= dict.fromkeys(storage_ids(outputs), -1)
        elif sources and name == "_local_scalar_dense" and args[0].dtype is not torch.bool:
            self.flows.append(Flow(_HOST_READ, sources, 1, 0))
        elif sources and outputs:
            self._writer |= dict.fromkeys(storage_ids(outputs), len(self.flows))
            self.flows.append(
                Flow(name, sources, outputs[0].numel(), self._axis_length(name, named), self._bound(name, named))
            )
        return result

    def _axis_length(self, name: str, named: dict[str, Any]) -> int:
        if name.startswith("masked_scatter") and self.is_from_batch(named["source"]):
            return int(named["mask"].numel())  # It deals entries out in order, whichever row they belong to.
        if name.startswith("embedding") and named.get("scale_grad_by_freq"):
            return int(named["indices"].numel())
        return _axis_length(name, named)

    def _bound(self, name: str, named: dict[str, Any]) -> float:
        if name.rstrip("_") not in _BOUNDS or next(tensors_in(named)).numel() != 1:
            return 0
        if name.startswith(("minimum", "clamp_max")) or named.get("max") is not None:
            return math.inf
        constants = (
            v for v in named.values() if not isinstance(v, Tensor) or (v.numel() == 1 and not self.is_from_batch(v))
        )
        return max((float(value) for value in constants if value is not None), default=0)


def _axis_length(name: str, named: dict[str, Any]) -> int:
    tensor = next(tensors_in(named))
    if name.startswith("_scaled_dot_product"):
        return tensor.shape[-2]
    if name == "convolution":
        return sum(tensor.shape[1:])
    if name not in _ALONG_AN_AXIS or not tensor.ndim:
        return 0
    dims = named.get("dims", named.get("dim", -1))
    dims = [dims] if isinstance(dims, int) else dims
    return sum(tensor.shape[dim] for dim in dims) if dims else tensor.numel()


def coupling(once: list[Flow], twice: list[Flow]) -> str | None:
    """How the rows affect each other, or None if they do not."""
    if [flow.name for flow in once] != [flow.name for flow in twice]:
        return "the forward pass runs other operators for another number of rows"
    pooled_by: dict[int, str] = {}
    for index, (small, large) in enumerate(zip(once, twice, strict=True)):
        pools = [pooled_by[source] for source in large.sources if source in pooled_by]
        if small.axis_length != large.axis_length:
            return f"{large.name} works across the rows"
        if large.size > 2 * small.size:
            return f"{large.name} pairs each row with the others"
        if large.name in ("mul", "div", _HOST_READ) and (uneven := _NOT_ADDITIVE.intersection(pools)):
            return f"{min(uneven)} pools the rows, and its result scales the loss or is read on the host"
        if pools and large.bound > 1:
            return f"{pools[0]} pools the rows, and {large.name} holds its result against a threshold"
        if large.size == small.size > 0:
            pooled_by[index] = pools[0] if pools else large.name
        elif pools:
            return f"{pools[0]} pools the rows, and its result flows back into each of them"
    return None


def may_clamp_a_count(flows: list[Flow]) -> bool:
    """Whether a total over the batch is compared, clamped or read, and so may not be the divisor as it is."""
    totals: set[int] = set()
    for index, flow in enumerate(flows):
        from_total = not totals.isdisjoint(flow.sources)
        if from_total and flow.name in _CLAMPS:
            return True
        if flow.size == 1 and (from_total or flow.name in ("sum", "count_nonzero")):
            totals.add(index)
    return False


@cache
def _may_draw(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or any(
        "dropout" in name for name, _ in _torch.op_parameters(op)
    )


class WithoutChance(_torch.TorchDispatchMode):
    """Replaces random draws by constants, so that a batch and its pieces can be compared."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _may_draw(op):
            return op(*args, **(kwargs or {}))
        name, named = _torch.op_name(op), named_arguments(op, args, kwargs or {})
        rate = next(
            (key for key in ("dropout_p", "dropout") if named.get(key)),
            "p" if name == "native_dropout" else None,
        )
        if rate is not None:
            position = list(named).index(rate)
            if position < len(args):
                return op(*args[:position], 0.0, *args[position + 1 :], **(kwargs or {}))
            return op(*args, **{**kwargs, rate: 0.0})
        result = op(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in op.tags and isinstance(result, Tensor):
            if name.startswith("bernoulli"):
                result.fill_(1)
            elif name.startswith(("randint", "random")):
                result.fill_(
                    (named.get("low", named.get("from", 0)) + (named.get("high") or named.get("to") or 1) - 1) // 2
                )
            elif name.startswith(("rand", "normal", "uniform", "exponential")) and result.is_floating_point():
                result.fill_(0.75)
        return result
