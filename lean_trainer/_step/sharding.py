"""Takes a model from whole to sharded and back, with its optimizer's state. All ranks call these together."""

import functools
from collections.abc import Collection, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer._core import _torch
from lean_trainer._core.errors import warn
from lean_trainer._core.memory.storages import is_ordinary
from lean_trainer._core.optimizers import layers, state_tensors
from lean_trainer._core.state.holders import GradientHooks
from lean_trainer._core.tensors import HOST, full_dtype, runs_of
from lean_trainer._core.world import RankFailure
from lean_trainer._optim import packing, values
from lean_trainer._optim.shards import shard_shape
from lean_trainer._optim.weights import Weights, is_quantized
from lean_trainer._step.job import Job

#: A smaller weight saves too little, and stays on every rank.
_FEWEST_ELEMENTS = {"cpu": 1 << 7, "cuda": 1 << 14}
_BROADCAST_ELEMENTS = {"cpu": 1 << 14, "cuda": 1 << 23}
SHARD_KEY = "lean_trainer_shard"
_NO_LONGER_SHARDABLE = (
    "The optimizer's state is sharded for a weight that can no longer be, since it has got a gradient hook or is "
    "written to. Save a checkpoint, and resume from it."
)


def shardable(job: Job) -> list[Tensor]:
    """The weights that every rank can do without between their uses."""
    model, shards = job.model, job.weights.shards
    # cuDNN wants a recurrent layer's weights in one buffer, and a quantized layer keeps its own.
    special = (
        m for m in model.modules() if isinstance(m, nn.RNNBase) or is_quantized(m) or vars(m).get("sparse") is True
    )
    fixed = {parameter for module in special for parameter in module.parameters(recurse=False)}
    parameters = list(model.parameters())
    fixed.update(parameters[at] for at, _, _ in GradientHooks(parameters, alone=True).read())

    def suits(parameter: Tensor) -> bool:
        shape = shards.shape_of(parameter)
        is_large = shape.numel() >= _FEWEST_ELEMENTS[job.device.type] and shape[0] >= job.world.size
        is_plain = (
            type(parameter) is nn.Parameter
            and parameter.is_floating_point()
            and (parameter.is_contiguous() or parameter in shards.shapes)
        )
        return is_large and is_plain and parameter not in fixed and not job.state.written.pins(parameter)

    on_all = set.intersection(*job.world.gather("what to shard", {at for at, p in enumerate(parameters) if suits(p)}))
    return [parameters[at] for at in sorted(on_all)]


def _states(job: Job) -> Iterator[tuple[MutableMapping[Any, Any], Tensor]]:
    for layer in (layer for optimizer in job.optim.built() for layer in layers(optimizer)):
        yield from ((layer.state, key) for key, state in list(layer.state.items()) if isinstance(key, Tensor) and state)


def with_sharded_state(job: Job) -> set[Tensor]:
    """Also if another trainer has left it so."""
    shards = job.weights.shards
    return {p for states, p in _states(job) if any(shards.is_shard(v, shards.shape_of(p)) for v in states[p].values())}


def label_state(job: Job) -> None:
    """Notes in the groups, and so in the optimizer's `state_dict`, whose rows its state has."""
    for group in job.optim.get().param_groups:
        group[SHARD_KEY] = [job.world.rank, job.world.size]


def check_state(job: Job) -> None:
    own = [job.world.rank, job.world.size]
    is_foreign = any(group.get(SHARD_KEY, own) != own for group in job.optim.get().param_groups)
    if any(job.world.gather("whose state the optimizer has", is_foreign and job.optim.has_state())):
        raise ValueError(
            "The optimizer has loaded the state_dict of another rank, which holds only that rank's rows. Let each rank "
            "save and load its own, or use a checkpoint."
        )


def scatter(job: Job, parameters: Collection[Tensor]) -> None:
    """Each rank keeps its rows of these weights, of their optimizer's state and of their copies."""
    weights, shards = job.weights, job.weights.shards
    if not with_sharded_state(job) <= set(parameters):
        raise ValueError(_NO_LONGER_SHARDABLE)
    weights.stop_offloading()
    shapes = {parameter: parameter.shape for parameter in parameters}
    with job.meter.watch(enforce=False):
        for parameter in shapes:
            if parameter.is_meta:
                _torch.replace_data(
                    parameter,
                    torch.zeros(shard_shape(parameter.shape, job.world.size), dtype=parameter.dtype, device=HOST),
                )
                continue
            parameter.data = shards.shard_of(parameter.data)
            if parameter in weights.masters:
                weights.masters[parameter] = shards.shard_of(weights.masters[parameter])
        for states, parameter in _states(job):
            if parameter in shapes:
                states[parameter] = shard_of_state(job, states[parameter], shapes[parameter])
        shards.open(shapes)
        for follow in job.runtime.follow_sharding:
            follow()
    job.optim.sharded = bool(with_sharded_state(job))
    job.optim.forget_facts()


def shard_of_state(job: Job, state: dict[str, Any], whole: torch.Size) -> dict[str, Any]:
    def is_whole(value: object) -> bool:
        return isinstance(value, Tensor) and value.shape == whole and value.layout is torch.strided

    if job.world.size == 1 or not any(map(is_whole, state.values())):
        return state
    return {k: job.weights.shards.shard_of(v) if is_whole(v) else v for k, v in packing.unpacked(state, HOST).items()}


def gather(job: Job, *, for_good: bool = False) -> None:
    """Makes the weights whole, on the host. `for_good`, a rank whose model came on the meta device gets it back so."""
    weights, shards = job.weights, job.weights.shards
    if not shards.is_open:
        return
    to_meta = for_good and weights.came_on_meta
    shards.show(whole=False)
    try:
        with job.meter.watch(enforce=False):
            _make_whole(job, [] if to_meta else list(shards.shapes))
    except RankFailure:
        warn("A rank has gone with its share of the weights, which are now NaN here. Resume from the last checkpoint.")
        to_meta = weights.came_on_meta
        for parameter in () if to_meta else list(shards.shapes):
            weights.make_whole(parameter, shards.placeholder(parameter).to(HOST))
        if not for_good:
            raise
    finally:
        if to_meta:
            weights.give_back_to_meta()
        shards.close()
        job.optim.forget_facts()


def gather_some(job: Job, parameters: Collection[Tensor]) -> None:
    """With their optimizer's state."""
    shards, sliced = job.weights.shards, with_sharded_state(job)
    with job.meter.watch(enforce=False):
        for parameter in (parameter for parameter in parameters if parameter in sliced):
            for states in (states for states, owner in _states(job) if owner is parameter):
                states[parameter] = state = packing.unpacked(states[parameter], HOST)
                for key in sorted(
                    key for key, value in state.items() if shards.is_shard(value, shards.shapes[parameter])
                ):
                    shards.tables["state"] = functools.partial(_rows_of, state[key])
                    state[key] = shards.fetch(parameter, state[key].dtype, HOST, "state")
        shards.tables.pop("state", None)
        _make_whole(job, parameters)
    job.optim.forget_facts()


def _rows_of(tensor: Tensor, parameter: Tensor, rows: slice) -> Tensor:
    return tensor[rows]


def _make_whole(job: Job, parameters: Collection[Tensor]) -> None:
    weights = job.weights
    for parameter in parameters:
        weights.make_whole(parameter, weights.shards.fetch(parameter, values.true_dtype(weights, parameter), HOST))
    for follow in job.runtime.follow_sharding if parameters else ():
        follow()
    job.world.gather("whole weights")


@contextmanager
def gathered(job: Job, device: torch.device) -> Iterator[None]:
    """Inside, this rank alone has the whole weights. What is written to its own rows stays."""
    shards, checksums = job.weights.shards, {}
    shards.show(whole=True)
    try:
        with job.meter.watch(enforce=False):
            for parameter in shards.shapes:
                parameter.data = shards.fetch(parameter, parameter.dtype, device)
                checksums[parameter] = values.checksum(parameter.data)
        yield
    finally:
        for parameter, before in checksums.items():
            values.write_own_rows(job.weights, parameter, parameter.data, before)
        shards.show(whole=False)


def can_be_filled(weights: Weights) -> bool:
    registered = {*weights.parameters(), *(buffer for module in weights.modules() for buffer in module.buffers(False))}
    return all(t in registered and is_ordinary(t) for t in (*registered, *weights.others()) if t.is_meta)


def broadcast_model(job: Job, *, parameters: bool, to_shard: Collection[Tensor] = ()) -> None:
    """Gives every rank rank 0's buffers, and its parameters if asked. Of those `to_shard`, each keeps only its rows."""
    weights, world = job.weights, job.world
    if world.size == 1:
        return
    if weights.any_lazy():
        raise ValueError(
            "This rank has no rows in the first step, so its lazy layers have no shapes. Run a batch through the model "
            "on every rank first."
        )
    modules = list(weights.modules())
    if not can_be_filled(weights):
        raise ValueError(
            "The model has tensors on the meta device that are neither plain parameters nor buffers, so rank 0 cannot "
            "send them. Register them as buffers, or build the model on the CPU."
        )
    persistent = _torch.persistent_buffers(modules)
    buffers = list(filter(is_ordinary, dict.fromkeys(b for module in modules for b in module.buffers(recurse=False))))
    needed = [buffer for buffer in buffers if buffer in persistent]
    if parameters:
        trainable = job.optim.trainable() if job.optim.built() else ()
        needed += filter(is_ordinary, dict.fromkeys([*weights.parameters(), *trainable]))
    # A buffer outside the state may be a cache that has grown with this rank's batches.
    optional = [buffer for buffer in buffers if parameters and buffer not in persistent]
    shapes = world.gather("the model", [[(t.shape, t.dtype) for t in tensors] for tensors in (needed, optional)])
    if any(own != shapes[0][0] for own, _ in shapes):
        raise ValueError(
            "The ranks have models of different shapes or formats. Build the same one on each. For one without "
            "weights, build it under torch.device('meta'), since .to('meta') unties them."
        )
    needed += optional if all(each == shapes[0] for each in shapes) else []
    whole = {parameter: parameter.shape for parameter in to_shard}
    # Adagrad makes its state in its constructor.
    state = [tensor for optimizer in job.optim.built()[:1] for tensor in state_tensors(optimizer)]
    state = state if parameters and any(world.gather("who lacks state", any(t.is_meta for t in state))) else []
    with job.meter.watch(enforce=False):
        for tensor in state:
            _broadcast(job, tensor, tensor.shape)
        if to_shard and not world.leads:
            scatter(job, to_shard)
        for tensor in needed:
            _broadcast(job, tensor, whole.get(tensor, tensor.shape))
        if to_shard and world.leads:
            scatter(job, to_shard)
    weights.broadcast.update(needed if parameters else ())


def broadcast_new_parameters(job: Job) -> None:
    """Those that a hook has added in the middle of a run, from each rank's own draws."""
    weights = job.weights
    known = dict.fromkeys([*weights.parameters(), *job.optim.trainable()]) if weights.broadcast else ()
    new = [parameter for parameter in known if parameter not in weights.broadcast and is_ordinary(parameter)]
    if len(set(job.world.gather("new parameters", tuple(parameter.shape for parameter in new)))) > 1:
        raise ValueError("The ranks have added different parameters to the model. Add the same on each.")
    with job.meter.watch(enforce=False):
        for parameter in new:
            _broadcast(job, parameter, parameter.shape)
    weights.broadcast.update(new)


def _broadcast(job: Job, tensor: Tensor, whole: torch.Size) -> None:
    if tensor.is_meta:
        _torch.replace_data(tensor, torch.empty_like(tensor, device=HOST))
    weights, like = job.weights, torch.empty(whole, dtype=full_dtype(tensor.dtype), device="meta")
    for rows in runs_of(like, _BROADCAST_ELEMENTS[job.device.type]) if like.numel() else ():
        part = torch.empty_like(like[rows], device=job.device)
        if job.world.leads:
            part.copy_(values.read(weights, tensor, rows, job.device))
        job.world.broadcast(part)
        if tensor in weights.shards.shapes:
            own, start, part = weights.shards.own_rows(whole), rows.start if rows else 0, part if rows else part[0]
            if (first := max(start, own.start)) < (last := min(start + len(part), own.stop)):
                values.write(
                    weights, tensor, slice(first - own.start, last - own.start), part[first - start : last - start]
                )
        elif not job.world.leads:
            values.write(weights, tensor, rows, part)
