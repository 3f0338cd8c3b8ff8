"""Shows from shapes alone, whatever the values, whether the rows of a batch affect each other.

The forward pass runs on a few rows, and then on a batch that has each of them twice. A tensor with an entry for each
row doubles in size. One that comes from the batch and keeps its size is a reduction over the rows, and must not flow
back into one that doubles. One that grows faster pairs the rows up.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.guards import RowObserver, known_row_wise, named_arguments, written_tensors
from lean_trainer._core.memory.storages import new_storages, storage_ids, tensors_in

_HOST_READ = "item"
_SCANS = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"}
#: These mix the entries along an axis and keep its length.
_ALONG_AN_AXIS = {*_SCANS, "sort", "topk", "_softmax", "_log_softmax", "roll", "flip"}
#: Reductions that cannot be put together from those of the microbatches.
_NOT_ADDITIVE = {"max", "min", "amax", "amin", "median", "std", "var", "linalg_vector_norm", "logsumexp", "prod"}
_LOWER_BOUNDS = {"clamp", "clamp_min", "maximum", "gt", "lt", "ge", "le"}
_BOUNDS = {*_LOWER_BOUNDS, "clamp_max", "minimum"}
#: With any of these, the user's code may raise a count of 0 to 1.
_CLAMPS = {*_LOWER_BOUNDS, "clamp_", "clamp_min_", "max", "where", "eq", "ne", _HOST_READ}


@dataclass
class Flow:
    """One operator that reads data from the batch."""

    name: str
    #: The flows that wrote its inputs, with -1 for the batch itself.
    sources: tuple[int, ...]
    size: int
    #: The length of the axes along which it mixes entries.
    axis_length: int = 0
    #: The largest constant that it clamps to or compares with. One that it clamps to from above counts as infinite.
    bound: float = 0


class FlowRecorder(RowObserver):
    def __init__(self, batch: list[Tensor]) -> None:
        super().__init__()
        self.flows: list[Flow] = []
        #: For each storage that holds data from the batch, the flow that wrote it.
        self._writer = dict.fromkeys(storage_ids(batch), -1)
        #: For each whose length depends on the batch's values, as after a boolean mask, that length.
        self._selected: dict[int, int] = {}
        #: By their numbers, whether the nodes of the graph have data from the batch.
        self.nodes: dict[int, bool] = {}

    def is_from_batch(self, tensor: Tensor) -> bool:
        return not self._writer.keys().isdisjoint(storage_ids(tensor))

    def stand_in(self, original: Tensor, other: Tensor) -> None:
        for table in (self._writer, self._selected):
            known = next((table[key] for key in storage_ids(original) if key in table), None)
            for key in storage_ids(other):
                if known is None:
                    table.pop(key, None)
                else:
                    table[key] = known

    def selected_length(self, tensor: Tensor) -> int | None:
        return next((self._selected[key] for key in storage_ids(tensor) if key in self._selected), None)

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
        if not sources:
            return result
        self._note_selection(op, named, made)
        if known_row_wise.on:
            self._writer |= dict.fromkeys(storage_ids(outputs), -1)
        elif name == "clone":  # A reshape copies for some sizes only.
            self._writer |= dict.fromkeys(storage_ids(outputs), sources[0])
        elif name == "_local_scalar_dense" and args[0].dtype is not torch.bool:
            self.flows.append(Flow(_HOST_READ, sources, 1))
        elif outputs:
            self._writer |= dict.fromkeys(storage_ids(outputs), len(self.flows))
            axis_length, bound = self._axis_length(name, named), self._bound(name, named)
            self.flows.append(Flow(name, sources, outputs[0].numel(), axis_length, bound))
        return result

    def _note_selection(self, op: Any, named: dict[str, Any], made: list[Tensor]) -> None:
        inherited = {self._selected[key] for key in storage_ids(named) if key in self._selected}
        axes = [0] if torch.Tag.dynamic_output_shape in op.tags else []
        if _torch.op_name(op) == "index":  # It has that tag, but only a boolean mask selects.
            axes = [at for at, index in enumerate(named["indices"]) if index is not None and index.dtype is torch.bool]
        for tensor in (tensor for tensor in made if tensor.ndim and not tensor.is_nested):
            lengths = {tensor.shape[min(axes[0], tensor.ndim - 1)]} if axes else inherited & {*tensor.shape}
            self._selected |= {key: length for key in storage_ids(tensor) for length in lengths}

    def _axis_length(self, name: str, named: dict[str, Any]) -> int:
        if name.startswith("masked_scatter") and self.is_from_batch(named["source"]):
            return int(named["mask"].numel())  # It deals entries out in order, whichever row they belong to.
        if name.startswith("embedding") and named.get("scale_grad_by_freq"):
            return int(named["indices"].numel())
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

    def _bound(self, name: str, named: dict[str, Any]) -> float:
        if name.rstrip("_") not in _BOUNDS or next(tensors_in(named)).numel() != 1:
            return 0
        if name.startswith(("minimum", "clamp_max")) or named.get("max") is not None:
            return math.inf
        numbers = (v for v in named.values() if v is not None and (not isinstance(v, Tensor) or v.numel() == 1))
        return max((float(v) for v in numbers if not (isinstance(v, Tensor) and self.is_from_batch(v))), default=0)


def coupling(once: list[Flow], twice: list[Flow]) -> str | None:
    """How the rows affect each other, or None if they do not."""
    if [flow.name for flow in once] != [flow.name for flow in twice]:
        return "the forward pass runs other operators for another batch size"
    reduced_by: dict[int, str] = {}
    for index, (small, large) in enumerate(zip(once, twice, strict=True)):
        reductions = [reduced_by[source] for source in large.sources if source in reduced_by]
        if small.axis_length != large.axis_length:
            return f"{large.name} works across the rows of the batch"
        if large.size > 2 * small.size:
            return f"the loss compares samples with each other, in the operator {large.name}"
        if large.name in ("mul", "div", _HOST_READ) and (found := _NOT_ADDITIVE.intersection(reductions)):
            return f"{min(found)} pools the rows of the batch, and its result scales the loss or is read in Python"
        if reductions and large.bound > 1:
            return f"{reductions[0]} pools the rows of the batch, and {large.name} compares the result with a threshold"
        if large.size == small.size > 0:
            reduced_by[index] = reductions[0] if reductions else large.name
        elif reductions:
            return f"{reductions[0]} pools the rows of the batch, and its result flows back into each of them"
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
    has_dropout = any("dropout" in name for name, _ in _torch.op_parameters(op))
    return has_dropout or torch.Tag.nondeterministic_seeded in op.tags


class DisableRandomness(_torch.DispatchMode):
    """Replaces random draws by constants, so that a batch and its microbatches can be compared."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _may_draw(op):
            return op(*args, **(kwargs or {}))
        name, named = _torch.op_name(op), named_arguments(op, args, kwargs or {})
        rates = {"p"} if name == "native_dropout" else {key for key in ("dropout_p", "dropout") if named.get(key)}
        named |= dict.fromkeys(rates, 0.0)
        result = op(*list(named.values())[: len(args)], **{key: named[key] for key in kwargs or ()})
        if not rates and torch.Tag.nondeterministic_seeded in op.tags and isinstance(result, Tensor):
            if name.startswith("bernoulli"):
                result.fill_(1)
            elif name == "multinomial":
                count = 1 if named.get("replacement") else named["num_samples"]
                result.copy_(named["self"].topk(count).indices)
            elif name.startswith(("randint", "random")):
                low, high = named.get("low", named.get("from", 0)), named.get("high") or named.get("to") or 1
                result.fill_((low + high - 1) // 2)
            elif name.startswith(("rand", "normal", "uniform", "exponential")) and result.is_floating_point():
                result.fill_(0.75)
        return result
