"""Gathers sharded weights for their passes, and reduces their gradients, with `fully_shard`.

`fully_shard` replaces a module's class and its parameters for good. So it is applied to private units, each of which
calls one of the model's blocks. While a unit is gathered, the block's own `Parameter` objects point at its memory.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from lean_trainer._core import _torch, trees
from lean_trainer._core.memory.meter import Meter
from lean_trainer._core.memory.storages import storage_ids, tensors_in
from lean_trainer._core.patching import can_patch, patched
from lean_trainer._core.tensors import needs_no_value
from lean_trainer._distributed.group import Group
from lean_trainer._distributed.lockstep import AllGather, Collective, Lockstep, ReduceScatter
from lean_trainer._optim import gradients
from lean_trainer._optim.shards import Shards

#: A module with a larger share of the sharded weights is divided further, unless it is one of a list of its kind.
_LARGEST_SHARE = 0.25


def blocks_of(
    model: nn.Module, shards: Shards, in_root: Collection[str] | None
) -> dict[nn.Module | None, list[Tensor]]:
    """The sharded weights by the module that gathers them. Under None are those that are gathered for a whole pass.

    Those include the weights whose names are `in_root`, or with None all.
    """
    if in_root is None:
        return {None: list(shards.shapes)}
    sizes = {parameter: shape.numel() for parameter, shape in shards.shapes.items()}
    named = list(model.named_parameters(remove_duplicate=False))
    uses, pinned = Counter(parameter for _, parameter in named), {p for name, p in named if name in in_root}
    limit = _LARGEST_SHARE * sum(sizes.values())

    def size(module: nn.Module) -> int:
        return sum(sizes.get(parameter, 0) for parameter in module.parameters())

    def blocks(parent: nn.Module) -> Iterator[nn.Module]:
        kinds = Counter(map(type, parent.children()))
        for module in filter(size, parent.children()):
            is_listed = isinstance(parent, nn.ModuleList) and kinds[type(module)] > 1
            is_block = is_listed or size(module) <= limit or not any(map(size, module.children()))
            is_callable = can_patch(module) and _torch.forward_of(module) is not _torch.forward_of(nn.Module())
            yield from [module] if is_block and is_callable else blocks(module)

    found: dict[nn.Module | None, list[Tensor]] = {}
    for block in blocks(model):
        inside = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        found[block] = [p for p, count in inside.items() if p in sizes and count == uses[p] and p not in pinned]
    taken = {parameter for parameters in found.values() for parameter in parameters}
    found[None] = [parameter for parameter in sizes if parameter not in taken]
    return {block: parameters for block, parameters in found.items() if parameters}


class NotGathered(BaseException):
    """The loss has used a weight outside its block."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__("a weight is used outside its block")
        self.weight = weight


class _Absent(nn.Parameter):
    """The class of a weight while a pass runs without its values. NaN alone may vanish in a comparison."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not needs_no_value(func) and func is not Tensor.untyped_storage:
            raise NotGathered(next(tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is cls))
        with _torch.as_plain_tensors():
            return func(*args, **(kwargs or {}))


class _Unit(nn.Module):
    """FSDP2 sees weights of one dtype, and a call with the tensors that go in and come out."""

    def __init__(self, shards: Shards, weights: Sequence[Tensor], sums: Mapping[Tensor, Tensor], meter: Meter) -> None:
        super().__init__()
        self.weights, self.trained = weights, [weight for weight in weights if weight in sums]
        self._shards, self._meter = shards, meter
        #: For each weight, FSDP2's parameter for the gathered value, and that without its padding.
        self.gathered: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self.used: set[Tensor] = set()
        self.reassigned: set[Tensor] = set()
        self.discards = False
        for index, weight in enumerate(weights):
            like = torch.empty(shards.padded_shape(weight), dtype=weight.dtype, device="meta")
            self.register_parameter(str(index), nn.Parameter(like, weight in sums))

    def forward(self, call: Callable[..., list[Tensor]], *inputs: Tensor) -> list[Tensor]:
        if not self.gathered:
            for weight, whole in zip(self.weights, self.parameters(recurse=False), strict=True):
                self.gathered[weight] = whole, whole.data[: self._shards.shapes[weight][0]]
        self.point_weights()
        return call(*inputs)

    def run(self, call: Callable[..., Any], inputs: Sequence[Tensor], outputs_of: Callable[[Any], list[Tensor]]) -> Any:
        results = []

        def inside(*tensors: Tensor) -> list[Tensor]:
            results.append(call(*tensors))
            return outputs_of(results[0])

        for output in self(inside, *inputs):
            if output.requires_grad and torch.is_grad_enabled():
                output.register_hook(self.point_weights)  # After FSDP2's own hook has gathered them again.
        self.point_weights()
        return results.pop()

    def point_weights(self, _: object = None) -> None:
        """At the gathered values, or at NaN once FSDP2 has freed those."""
        with _torch.without_function_modes():
            for weight, (whole, value) in self.gathered.items():
                placeholder, is_there = self._shards.placeholder(weight), bool(whole.untyped_storage().nbytes())
                if weight.untyped_storage() not in (placeholder.untyped_storage(), whole.untyped_storage()):
                    self.reassigned.add(weight)
                weight.data, weight.__class__ = (value, nn.Parameter) if is_there else (placeholder, _Absent)
            self.recount()

    def recount(self) -> None:
        self._meter.recount(whole for whole, _ in self.gathered.values())

    def around_reduce(self, reduce: Callable[[], None]) -> None:
        """A weight without a gradient gets zeros, since every rank must reduce the same weights."""
        grads = gradients.detach(self.weights)
        if self.gathered and not (self.discards or grads.keys().isdisjoint(self.trained)):
            self.used.update(grads)
            for weight in self.trained:
                whole = self.gathered[weight][0]
                whole.grad = _padded(grads.pop(weight), whole.shape) if weight in grads else torch.zeros_like(whole)
        del grads
        reduce()
        self.point_weights()


def _padded(grad: Tensor, shape: torch.Size) -> Tensor:
    rows, grad = shape[0] - len(grad), grad.to_dense()
    return F.pad(grad, (0, 0) * (grad.ndim - 1) + (0, rows)) if rows else grad.contiguous()


class Units:
    """The model must have its shards as parameters now, and whole shapes in the passes."""

    def __init__(
        self,
        world: Group,
        shards: Shards,
        blocks: Mapping[nn.Module | None, Sequence[Tensor]],
        sums: Mapping[Tensor, Tensor],
        meter: Meter,
        *,
        reshard: bool,
        trial: bool,
    ) -> None:
        from torch.distributed.fsdp import fully_shard  # Importing it takes a second.

        #: This rank's shard of each gradient, summed over the ranks and the passes.
        self.sums = sums
        self.lockstep = Lockstep(world, self._join, trial=trial)
        self._world, self._shards, self._in_step = world, shards, False
        self._values = {weight: weight.data for weights in blocks.values() for weight in weights}
        self._units: list[_Unit] = []
        self._by_block: dict[nn.Module | None, list[_Unit]] = {None: []}
        with _torch.unobserved():
            for block, weights in blocks.items():
                for dtype in dict.fromkeys(weight.dtype for weight in weights):
                    unit = _Unit(shards, [weight for weight in weights if weight.dtype is dtype], sums, meter)
                    self._shard(unit, reshard=reshard and block is not None)
                    self._by_block.setdefault(block, []).append(unit)
            root = _Unit(shards, [], {}, meter)
            root.units = nn.ModuleList(self._units)
            fully_shard(root, mesh=world.mesh)
            self._by_block[None].insert(0, root)

    def _shard(self, unit: Any, *, reshard: bool) -> None:
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor, Shard

        fully_shard(unit, mesh=self._world.mesh, reshard_after_forward=reshard)
        for index, weight in enumerate(unit.weights):
            shard = DTensor.from_local(self._values[weight], self._world.mesh, [Shard(0)])
            setattr(unit, str(index), parameter := nn.Parameter(shard, weight in self.sums))
            if weight in self.sums:  # FSDP2 adds to a gradient that is there.
                parameter.grad = DTensor.from_local(self._values[weight], self._world.mesh, [Shard(0)])
                _torch.set_local_tensor(parameter.grad, self.sums[weight])
        unit.set_custom_all_gather(AllGather(self.lockstep, len(self._units)))
        unit.set_custom_reduce_scatter(ReduceScatter(self.lockstep, len(self._units)))
        if self._world.size > 1:
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_gradient_divide_factor(1.0)
        _torch.around_fsdp_reduce(unit, unit.around_reduce)
        self._units.append(unit)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around the passes of a step."""
        for weight, value in self._values.items():
            if weight.data_ptr() != value.data_ptr():  # The optimizer has assigned to `.data`.
                weight.data = value.copy_(weight.data)
        for unit in self._units:
            unit.used.clear()
            unit.reassigned.clear()
        if self.sums:
            _torch.zero_all(list(self.sums.values()))
        with self._shards.in_passes():
            try:
                self._in_step = True
                for weight in self._values:
                    weight.__class__ = _Absent
                yield
            finally:
                self._in_step = False
                for weight in self._values:
                    weight.__class__ = nn.Parameter
                gradients.clear(self._values)

    @property
    def used(self) -> set[Tensor]:
        return set().union(*(unit.used for unit in self._units))

    @property
    def reassigned(self) -> set[Tensor]:
        """The weights to whose `.data` the loss has assigned."""
        return set().union(*(unit.reassigned for unit in self._units))

    def forward(self, call: Callable[[], Any], loss_of: Callable[[Any], Tensor]) -> Any:
        """One forward pass of the whole loss."""
        for unit in self._units:
            unit.discards = False
        return _nested(self._by_block[None], call, (), lambda result: [_base(loss_of(result))])

    def call(self, block: nn.Module, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """FSDP2 is not shown the containers among the arguments, since it would pass on copies of them."""
        if not self._in_step:
            return forward(*args, **kwargs)
        given = {id(value): value for value in (*args, *kwargs.values()) if _is_differentiable(value)}
        came_in = {id(_base(tensor)) for tensor in given.values()}

        def call(*tensors: Tensor) -> Any:
            new = dict(zip(given, tensors, strict=True))
            return forward(*(new.get(id(a), a) for a in args), **{k: new.get(id(v), v) for k, v in kwargs.items()})

        def outputs_of(result: Any) -> list[Tensor]:
            bases = (_base(tensor) for _, tensor in trees.tensors(result) if _is_differentiable(tensor))
            return [base for base in bases if base.grad_fn and id(base) not in came_in]

        return _nested(self._by_block[block], call, list(given.values()), outputs_of)

    def discard_gradients(self) -> None:
        """For a pass in which nothing counts. FSDP2 needs its backward pass all the same."""
        for unit in self._units:
            unit.discards = True

    def keep_saved(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        """Keeps a gathered weight that is saved for backward from being offloaded."""
        if storage_ids(tensor).isdisjoint(self._gathered_by_storage()):
            return None
        return functools.partial(_same, tensor.detach())

    def _gathered_by_storage(self) -> dict[int, Tensor]:
        pairs = (pair for unit in self._units for pair in unit.gathered.items())
        return {_torch.storage_id(whole.untyped_storage()): weight for weight, (whole, _) in pairs}

    def absent_among(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The weights whose placeholders these tensors are, and those whose freed memory."""
        plain = [
            t
            for t in tensors
            if type(t) in (*_torch.ORDINARY, _Absent) and t.layout is torch.strided and not t.is_nested
        ]
        placeholders = map(self._shards.owner_of_placeholder, storage_ids(plain))
        empty = storage_ids([tensor for tensor in plain if tensor.numel() and not tensor.untyped_storage().nbytes()])
        freed = [weight for key, weight in self._gathered_by_storage().items() if key in empty] if empty else []
        return [weight for weight in placeholders if weight is not None], freed

    def unreduced(self) -> list[Tensor]:
        """After a backward pass, the weights that have had a gradient outside their block."""
        return [weight for weight in self.sums if weight.grad is not None]

    def _join(self, collective: Collective) -> None:
        """With the layout of FSDP2's buffers: the shards one after the other, in the order of the weights."""
        (kind, index), world = collective, self._world
        unit, device = self._units[index], torch.get_device_module(world.device)
        all_gather, reduce_scatter = _torch.fsdp_collectives()
        with world.answered(), _torch.unobserved(), _torch.without_function_modes(), torch.no_grad():
            device.synchronize(world.device)  # FSDP2 has streams of its own.
            own = torch.cat([self._values[w].view(-1) for w in (unit.weights if kind == "gather" else unit.trained)])
            whole = own.new_zeros(world.size * len(own))
            if kind == "gather":
                all_gather(whole, own, world.tensors)
            else:
                reduce_scatter(own, whole, world.tensors, dist.ReduceOp.SUM)
                sums = [self.sums[weight].view(-1) for weight in unit.trained]
                for total, part in zip(sums, own.split(list(map(len, sums))), strict=True):
                    total.add_(part)
            device.synchronize(world.device)

    def free_gathered(self) -> None:
        """After a failure, or when the plan ends. The units cannot be used again."""
        torch.get_device_module(self._world.device).synchronize(self._world.device)
        for unit in self._units:
            for whole, _ in unit.gathered.values():
                whole.grad = None
                whole.untyped_storage().resize_(0)
            unit.recount()

    def close(self) -> None:
        """FSDP2's objects refer to each other, and its registry keeps them, so their tensors are emptied."""
        self.free_gathered()
        for unit in self._units:
            _torch.empty_fsdp_unit(unit)
        self._values, self.sums = {}, {}


def _base(tensor: Tensor) -> Tensor:
    """A hook on a view would be lost if the view is then changed in place."""
    base = _torch.base_of_view(tensor)
    return base if base is not None and base.requires_grad else tensor


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _is_differentiable(value: object) -> bool:
    return type(value) is Tensor and value.requires_grad


def _nested(units: Sequence[_Unit], call: Callable[..., Any], inputs: Sequence[Tensor], outputs_of: Any) -> Any:
    if not units:
        return call(*inputs)
    return units[0].run(lambda *tensors: _nested(units[1:], call, tensors, outputs_of), inputs, outputs_of)


class Router:
    """Sends the calls of blocks through their units, which are built in a plan's first step.

    It patches the blocks before that, or taking the step back would undo the patches.
    """

    def __init__(self, blocks: Iterable[nn.Module | None], stack: ExitStack) -> None:
        self.units: Units | None = None
        for block in (block for block in blocks if block is not None):
            stack.enter_context(patched(block, _through_units, self))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a patched model has weights of its own, and gets None for its router."""
        return type(None), ()


def _through_units(router: Router | None, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return router.units.call(block, forward, args, kwargs) if router and router.units else forward(*args, **kwargs)
