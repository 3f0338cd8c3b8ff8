"""Which dimensions each operator keeps apart. An operator without a rule is never tiled.

A rule gives, for each dimension of each tensor argument, the output's dimension that it runs along. It gives None where
the operator mixes the entries, or treats them differently by their position.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from lean_trainer._step.lazy.axes import Shape

Dims = list[int | None]


class Call(NamedTuple):
    #: The arguments by name, with their defaults.
    named: dict[str, Any]
    #: Those of the tensor arguments, in order.
    shapes: Sequence[Shape]
    #: The number of the output's dimensions.
    ndim: int


Rule = Callable[[Call], list[Dims] | None]

RESHAPES = {"seed", "view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias"}
PERMUTATIONS = {"permute", "transpose", "t"}
#: These pick entries and compute nothing, so a tile of their output is some rows of their input.
SELECTIONS = {"slice", "select", "index", "index_select", *PERMUTATIONS}
#: With `reduction="none"` these are pointwise.
POINTWISE_LOSSES = {
    "mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
}  # fmt: skip
#: Their results have no gradient.
CONSTANTS = {"detach", "zeros_like", "ones_like", "full_like", "empty_like"}
#: What is worth not computing twice.
HEAVY = {"linear", "attention", "mm", "addmm", "bmm", "baddbmm", "convolution"}


def _without(ndim: int, mixed: Collection[int] = ()) -> Dims:
    mixed = {dim % max(1, ndim) for dim in mixed}
    return [None if dim in mixed else dim for dim in range(ndim)]


def _aligned(ndim: int, output: int, mixed: int = 0) -> Dims:
    """As in broadcasting, but for the last `mixed` dimensions."""
    return [output - ndim + dim if dim < ndim - mixed else None for dim in range(ndim)]


def _first_only(call: Call, dims: Dims) -> list[Dims]:
    """The other arguments are needed whole."""
    return [dims, *(_aligned(len(shape), 0, len(shape)) for shape in call.shapes[1:])]


def _listed(dims: Any) -> list[int]:
    return [dims] if isinstance(dims, int) else list(dims or ())


def _pointwise(call: Call) -> list[Dims]:
    return [_aligned(len(shape), call.ndim) for shape in call.shapes]


def _pointwise_loss(call: Call) -> list[Dims] | None:
    return None if call.named["reduction"] else _pointwise(call)


def _along(call: Call) -> list[Dims] | None:
    """Such as `softmax`, `sort`, `gather` and `cat`: all arguments agree in the other dimensions."""
    dims = _listed(call.named.get("dim", call.named.get("dims")))
    agree = all(len(shape) in (0, call.ndim) for shape in call.shapes)
    return [_without(len(shape), dims) for shape in call.shapes] if dims and agree else None


def _scatter(call: Call) -> list[Dims]:
    """An index that is shorter in some dimension is not broadcast, but leaves the rest alone."""
    uneven = [dim for dim in range(call.ndim) if len({shape[dim] for shape in call.shapes if shape}) > 1]
    return [_without(len(shape), [call.named["dim"], *uneven]) for shape in call.shapes]


def _along_first(call: Call) -> list[Dims]:
    return _first_only(call, _without(call.ndim, [call.named["dim"]]))


def _reduction(call: Call) -> list[Dims] | None:
    if not (dims := _listed(call.named.get("dim"))):
        return None
    kept, numbers = _without(len(call.shapes[0]), dims), iter(range(call.ndim))
    return [kept if call.named.get("keepdim") else [None if dim is None else next(numbers) for dim in kept]]


def _stack(call: Call) -> list[Dims]:
    new = call.named["dim"] % call.ndim
    return [[dim + (dim >= new) for dim in range(len(shape))] for shape in call.shapes]


def _permutation(call: Call) -> list[Dims]:
    order = [dim % call.ndim for dim in call.named.get("dims", range(call.ndim))]
    if "dims" not in call.named:
        a, b = call.named.get("dim0", 0), call.named.get("dim1", -1)
        order[a], order[b] = order[b], order[a]
    return [[order.index(dim) for dim in range(call.ndim)]]


def _index(call: Call) -> list[Dims] | None:
    dims, ndim = [at for at, index in enumerate(call.named["indices"]) if index is not None], len(call.shapes[0])
    if dims[-1] - dims[0] >= len(dims):  # Indices that are not neighbours move their dimensions to the front.
        return None
    after = range(call.ndim - ndim + dims[-1] + 1, call.ndim)
    return _first_only(call, [*range(dims[0]), *[None] * len(dims), *after])


def _repeat(call: Call) -> list[Dims]:
    return [[dim if call.named["repeats"][dim or 0] == 1 else None for dim in _pointwise(call)[0]]]


def _all_but_last(count: int | Callable[[dict[str, Any]], int]) -> Rule:
    return lambda call: _first_only(
        call, _aligned(call.ndim, call.ndim, count(call.named) if callable(count) else count)
    )


def _pad(call: Call) -> list[Dims]:
    pad = call.named.get("pad") or call.named["padding"]
    return [_without(call.ndim, [-1 - at // 2 for at, amount in enumerate(pad) if amount])]


def _batched(call: Call) -> list[Dims]:
    """Only samples are apart."""
    return _first_only(call, [0, *[None] * (len(call.shapes[0]) - 1)])


def _product(call: Call) -> list[Dims]:
    batch = list(range(call.ndim - 2))
    added = [_aligned(len(shape), call.ndim) for shape in call.shapes[:-2]]
    return [*added, [*batch, call.ndim - 2, None], [*batch, None, call.ndim - 1]]


def _attention(call: Call) -> list[Dims]:
    return [_aligned(len(shape), call.ndim, 3 if call.named["enable_gqa"] else 2) for shape in call.shapes]


def _embedding(call: Call) -> list[Dims] | None:
    if call.named["scale_grad_by_freq"] or call.named["sparse"]:
        return None
    return [[None, None], _without(call.ndim - 1)]


def _nll_loss(call: Call) -> list[Dims] | None:
    if call.named["reduction"] or not call.ndim:
        return None
    scores, _, *weights = _first_only(call, [0, None, *range(1, call.ndim)])
    return [scores, _without(call.ndim), *weights]


def _table(*entries: tuple[Rule, str | Collection[str]]) -> dict[str, Rule]:
    return {name: rule for rule, names in entries for name in (names.split() if isinstance(names, str) else names)}


_RULES = _table(
    (_pointwise, CONSTANTS),
    (_pointwise, "_to_copy copy fill zero expand dropout masked_fill hardswish log_sigmoid_forward _prelu_kernel"),
    (_pointwise, "floor_divide rsub"),
    (_pointwise_loss, POINTWISE_LOSSES),
    (_along, "_softmax _safe_softmax _log_softmax cumsum cumprod logcumsumexp cummax cummin sort topk glu flip roll"),
    (_along, "slice cat gather"),
    (_scatter, "scatter scatter_add scatter_reduce"),
    (_along_first, "index_select index_fill"),
    (_reduction, "sum nansum mean prod logsumexp var std var_mean std_mean linalg_vector_norm norm any all select"),
    (_reduction, "max min amax amin aminmax argmax argmin median kthvalue count_nonzero"),
    (_stack, "stack"),
    (_permutation, PERMUTATIONS),
    (_index, "index"),
    (_repeat, "repeat"),
    (_pad, "constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d"),
    (_all_but_last(1), "linear upsample_nearest1d upsample_linear1d"),
    (_all_but_last(2), "tril triu upsample_nearest2d upsample_bilinear2d upsample_bicubic2d"),
    (_all_but_last(2), "avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices adaptive_max_pool2d"),
    (_all_but_last(3), "avg_pool3d _adaptive_avg_pool3d max_pool3d_with_indices upsample_nearest3d"),
    (_all_but_last(lambda named: len(named["normalized_shape"])), "native_layer_norm _fused_rms_norm"),
    (_batched, "convolution native_group_norm frozen_batch_norm"),
    (_product, "mm addmm bmm baddbmm"),
    (_attention, "attention"),
    (_embedding, "embedding"),
    (_nll_loss, "nll_loss_forward nll_loss2d_forward"),
)


def dims_of(op: Any, name: str, call: Call) -> list[Dims] | None:
    rule = _pointwise if torch.Tag.pointwise in getattr(op, "tags", ()) else _RULES.get(name)
    return rule(call) if rule else None
