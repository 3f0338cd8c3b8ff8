"""The sections that the engine stores, with those of its optimizers and plans, and the order of restoring them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lean_trainer._core.encoding.tensor_file import Source, TensorDict, Tensors
from lean_trainer._core.encoding.tree import Unstorable, decode, encode, storable
from lean_trainer._core.errors import BudgetError, warn
from lean_trainer._core.memory import host, link
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._core.memory.storages import bytes_on
from lean_trainer._core.optimizers import layers, members_of, parameters_of, state_tensors
from lean_trainer._core.tensors import HOST
from lean_trainer._optim import packing
from lean_trainer._optim.gradients import LossScale
from lean_trainer._optim.probe import is_movable
from lean_trainer._optim.shards import shard_shape
from lean_trainer._planner import records
from lean_trainer._planner.plan import Plan
from lean_trainer._planner.strategy import Strategy, named
from lean_trainer._step import sharding
from lean_trainer._step.job import Job
from lean_trainer.engine.checkpointing.changes import Changes, model_mismatch, parameters_by_name, shape_lazy_layers
from lean_trainer.engine.checkpointing.step_state import StepState
from lean_trainer.engine.phases import PhaseExecutors, Planners
from lean_trainer.engine.plan_cache import CachedPlan, PlanCache
from lean_trainer.engine.session import Session
from lean_trainer.strategies.optimizer_memory import replacement_by

FORMAT, VERSION = "lean_trainer engine", 2
#: On the CPU, state above this share of the budget stays unread while the run is planned.
_EARLY_SHARE = 0.25
#: These belong to the device and the ranks that the run is on now.
_KERNEL_OPTIONS = ("params", "fused", "foreach", "capturable", sharding.SHARD_KEY)
#: The plans' section follows the planner's own data, and so has a version of its own.
_PLANS_VERSION = 1
_ENTRY = {"planned_for": "planned_for", "fitted": "fitted", "failed": "failed", "small_batches": "small_batches"}


@dataclass(frozen=True)
class Shard:
    """One rank's encoded sections, and the tensors in them."""

    content: Mapping[str, Any]
    tensors: Tensors

    def __getitem__(self, section: str) -> Any:
        return decode(self.content[section], self.tensors)

    def optimizer_state(self, index: int) -> dict[str, Any]:
        return dict(decode(self.content["optimizer_states"][index], self.tensors))


@dataclass(frozen=True)
class Saved:
    """`name` is for errors, and `state_bytes` is the size of all but the weights."""

    name: str
    shards: Sequence[Shard]
    weights: Tensors
    state_bytes: int


class EngineState:
    def __init__(self, job: Job, planners: Planners, session: Session) -> None:
        self.changes, self.step_state = Changes(job), StepState(job)
        self._job, self._planners, self._session = job, planners, session

    def capture(
        self, tensors: dict[str, Source], sections: Mapping[str, Any], *, whole: bool = False
    ) -> tuple[dict[str, Any], dict[str, Source]]:
        """This rank's sections with a loop's own, encoded, and the weights. Unless `whole`, ranks share the work."""
        job, states = self._job, list[Any]()
        list(job.optim.arriving_state())
        record, weights = self.changes.capture() if whole or job.world.leads else (None, {})
        other, scale, shared = self._planners[None].permanent, job.optim.loss_scale, job.optim.sharded or not whole

        def later(state: Any) -> tuple[int, int]:
            states.append(encode(state, tensors))
            return job.world.rank * shared, len(states) - 1

        try:
            captured = [_capture_optimizer(job, layer, later, own_only=shared) for layer in _layers(job, other)]
            own = {
                "updates": job.optim.updates,
                "loss_scale": scale and {"value": scale.value, "good_steps": scale.good_steps},
                "model": record,
                "optimizer": {"kinds": _kinds(job), "replacement": other and other.name, "layers": captured},
                "plans": _capture_plans(job, self._session.last_executors),
            }
            content = {name: encode(section, tensors) for name, section in {**own, **sections}.items()}
        except Unstorable as error:
            raise TypeError(
                f"The state of the optimizer, the loader or a module holds {error}, which a checkpoint cannot store. "
                "Keep it as tensors, arrays, numbers and strings."
            ) from None
        shapes, names = job.weights.shards.shapes, parameters_by_name(job).items()
        rows = {name: shapes[parameter][0] for name, parameter in names if parameter in shapes}
        return content | {"optimizer_states": states} | ({"sharded_rows": rows} if job.world.size > 1 else {}), weights

    def check(self, saved: Saved) -> None:
        """Raises if it is another model's or another optimizer's, before anything has been overwritten."""
        job, stored, constraints = self._job, saved.shards[0]["optimizer"], self._planners.constraints
        if not job.weights.any_lazy():
            self._session.broadcast_weights()  # What is frozen came from rank 0 in the first run too.
        shape_lazy_layers(job.model, record := saved.shards[0]["model"])
        if not job.weights.any_lazy():
            job.optim.get()
        if fault := model_mismatch(job, record):
            raise ValueError(f"{saved.name} is of another model: {fault}. Build the model as that run did.")
        fault = _optimizer_mismatch(job, stored)
        own, used = self._planners[None].permanent, stored["replacement"]
        allowed = constraints.fidelity == "any" or (constraints.fidelity == "auto" and not job.options.own_optimizer)
        if used != (own and own.name) and (own or job.optim.updates or not allowed or used in constraints.excluded):
            fault = f"its plan used {used or 'the optimizer itself'}, which this run's arguments rule out"
        if fault:
            raise ValueError(f"{saved.name} does not suit this optimizer: {fault}. Use that run's arguments.")
        _check_host_memory(job, saved)

    def restore_model(self, saved: Saved) -> None:
        """A loop builds its schedulers after this, and before `restore_optimizer` sets the rates."""
        job, first = self._job, saved.shards[0]
        self._session.release()
        job.weights.shards.wait_for_readers()
        self.changes.restore(first["model"], saved.weights)
        job.optim.sharded, job.optim.updates, scale = False, first["updates"], first["loss_scale"]
        job.optim.loss_scale = scale and LossScale(scale["value"], scale["good_steps"])
        parameters = parameters_by_name(job)
        for layer, record in reversed(list(zip(layers(job.optim.get()), first["optimizer"]["layers"], strict=False))):
            for group in record["groups"][len(layer.param_groups) :]:  # Those that a hook had added on the way.
                layer.add_param_group(group | {"params": [parameters[name] for name in group["params"]]})
        job.optim.facts()  # Now, since a state that is partly read would mislead the probe.

    def restore_optimizer(self, saved: Saved) -> None:
        job, shards, stored = self._job, saved.shards, saved.shards[0]["optimizer"]
        other = named(stored["replacement"]) if stored["replacement"] else None
        parts = [shard["optimizer"]["layers"] for shard in shards[1:]]
        for layer, record, *of_other_ranks in zip(_layers(job, other), stored["layers"], *parts, strict=True):
            for part in of_other_ranks:
                record["state"] |= part["state"]
            record["shards"] = [part.get("shards", {}) for part in (record, *of_other_ranks)]
            _restore_optimizer(job, layer, record, shards)
        for phase in job.phases() if job.optim.updates else ():
            self._planners[phase].keep_optimizer([other] if other else [])
        _restore_plans(job, self._session.executors, shards[0]["plans"])
        # A profile has no room beside the state, and the plan may want it in fewer bits.
        is_small = saved.state_bytes <= _EARLY_SHARE * job.meter.room
        if job.world.size == 1 and (link.is_accelerator(job.device) or is_small):
            list(job.optim.arriving_state())

    def plan_from(self, record: dict[str, Any], phase: str | None) -> Plan | None:
        """None for a stored plan that this run's arguments rule out."""
        with self._job.in_phase(phase):
            return records.plan_of(record, self._job, self._planners.constraints)

    def state_dict(self) -> dict[str, Any]:
        job, tensors = self._job, dict[str, Source]()
        self._session.release()
        self._session.synchronize()
        content, weights = self.capture(tensors, {}, whole=True)
        own = {"content": content, "tensors": TensorDict.of(tensors)}
        shards = job.world.gather("the engine's state", own) if job.optim.sharded else [own]
        return {"format": FORMAT, "version": VERSION, "weights": TensorDict.of(weights), "shards": shards}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise ValueError("This is not what Engine.state_dict() returns. Load a model's state into the model.")
        if state["version"] > VERSION:
            raise ValueError(f"The state has the newer format version {state['version']}. Upgrade lean_trainer.")
        shards = [Shard(shard["content"], TensorDict(shard["tensors"])) for shard in state["shards"]]
        size = sum(tensor.nbytes for shard in state["shards"] for tensor in shard["tensors"].values())
        saved, session = Saved("The state", shards, TensorDict(state["weights"]), size), self._session
        session.release()
        session.executors.close()
        with nullcontext() if session.is_training else session.open(training=False):
            self.check(saved)
            self.restore_model(saved)
            self.restore_optimizer(saved)


def _check_host_memory(job: Job, saved: Saved) -> None:
    """A lone process reads the state before it plans, and the system would kill it once that fills the host."""
    if job.world.size == 1 and link.is_accelerator(job.device):
        replaced = (t for optimizer in job.optim.built() for t in state_tensors(optimizer) if not host.is_locked(t))
        room = host.host_memory()[0] + host.locked_bytes() + bytes_on(HOST, replaced)
        if saved.state_bytes > room:
            lack = f"its state needs {format_bytes(saved.state_bytes, round_up=True)}, and {format_bytes(room)}"
            raise BudgetError(
                f"{saved.name} does not fit the host's memory: {lack} is available. Free some.", job.meter.budget
            )


def _layers(job: Job, strategy: Strategy | None) -> list[Optimizer]:
    """With the optimizer that this strategy puts in the place of the user's."""
    replacement = replacement_by(strategy)
    return layers(job.optim.get()) + ([job.optim.get(replacement)] if replacement else [])


def _kinds(job: Job) -> dict[str | None, list[str]]:
    members = members_of(job.optim.get())
    return {phase: [type(layer).__name__ for layer in layers(member)] for phase, member in members.items()}


def _capture_optimizer(job: Job, layer: Optimizer, later: Callable[[Any], Any], *, own_only: bool) -> dict[str, Any]:
    """State goes by its parameter's name, and keeps its format. `later` marks a value that can be read by itself."""
    names = {parameter: name for name, parameter in parameters_by_name(job).items()}
    sharded = sharding.with_sharded_state(job)
    whole = [parameter for parameter in parameters_of(layer) if parameter not in sharded]
    own = _own_share(job, whole) if own_only else set(whole)
    options = (storable({k: v for k, v in group.items() if k not in _KERNEL_OPTIONS}) for group in layer.param_groups)
    members = ([names[parameter] for parameter in group["params"]] for group in layer.param_groups)
    return {
        "groups": [group | {"params": params} for group, params in zip(options, members, strict=True)],
        "state": {names[p]: later(s) for p, s in layer.state.items() if isinstance(p, Tensor) and p in own and s},
        "shards": {names[p]: later(s) for p, s in layer.state.items() if isinstance(p, Tensor) and p in sharded and s},
        "shared": {key: value for key, value in layer.state.items() if not isinstance(key, Tensor)},
        "rate": getattr(layer, "defaults", {}).get("lr"),
        "numbers": {key: value for key, value in vars(layer).items() if type(value) in (int, float)},
    }


def _own_share(job: Job, parameters: Sequence[Tensor]) -> set[Tensor]:
    """Of parameters whose state every rank has, those for which this one stores it."""
    loads, own = [0] * job.world.size, set[Tensor]()
    for parameter in sorted(parameters, key=lambda p: job.weights.shards.shape_of(p).numel(), reverse=True):
        rank = loads.index(min(loads))
        loads[rank] += job.weights.shards.shape_of(parameter).numel()
        own.update([parameter] if rank == job.world.rank else ())
    return own


def _read_state(job: Job, parameter: Tensor, pieces: Sequence[tuple[Shard, int]]) -> dict[str, Any]:
    """From one piece with the whole state, or one for each rank of its run. It is sharded if the parameter is."""
    shards, whole = job.weights.shards, job.weights.shards.shape_of(parameter)
    if parameter in shards.shapes and len(pieces) == job.world.size:
        shard, index = pieces[job.world.rank]
        return shard.optimizer_state(index)
    state, *others = (shard.optimizer_state(index) for shard, index in pieces)
    if others:
        state, *others = (packing.unpacked(each, HOST) for each in (state, *others))
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == shard_shape(whole, len(pieces)):
                state[key] = torch.cat([value, *(other[key] for other in others)])[: whole[0]]
    if parameter in shards.shapes:
        return sharding.shard_of_state(job, state, whole)
    for key, value in state.items():  # Fused kernels need state in its weight's order of memory.
        if is_movable(value, parameter) and not parameter.is_contiguous() and not packing.packed_keys(state):
            state[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
    return state


def _optimizer_mismatch(job: Job, stored: dict[str, Any]) -> str:
    def text(found: dict[str | None, list[str]]) -> str:
        return ", ".join(f"{names[0]}{f' for {phase}' if phase else ''}" for phase, names in found.items())

    if list(stored["kinds"].items()) != list(_kinds(job).items()):
        return f"it was trained with {text(stored['kinds'])}, and this run has {text(_kinds(job))}"
    names = {parameter: name for name, parameter in parameters_by_name(job).items()}
    for layer, record in zip(layers(job.optim.get()), stored["layers"], strict=False):
        ours = [{names[parameter] for parameter in group["params"]} for group in layer.param_groups]
        if ours != [set(group["params"]) for group in record["groups"][: len(ours)]]:
            return "its optimizer has other parameter groups than this run's"
    return ""


def _restore_optimizer(job: Job, layer: Optimizer, record: dict[str, Any], shards: Sequence[Shard]) -> None:
    """Leaves the state `unread`. `load_state_dict` would round it to the weights' format."""
    parameters, wrapped = parameters_by_name(job), any(len(names) > 1 for names in _kinds(job).values())
    rate = getattr(layer, "defaults", {}).get("lr")
    if record["rate"] not in (None, rate) and isinstance(rate, float):
        warn(f"The run goes on with its checkpoint's learning rate, not {rate:g}. Set another in param_groups later.")
    for group, saved in zip(layer.param_groups, record["groups"], strict=True):
        for key, value in saved.items():
            if isinstance(group.get(key), Tensor) and isinstance(value, Tensor):
                group[key].copy_(value)
            elif key != "params":
                group[key] = value
        group.pop(sharding.SHARD_KEY, None)
    vars(layer).update(record["numbers"])
    layer.state.clear()
    layer.state.update(record["shared"])
    places = {name: [place] for name, place in record["state"].items()}
    places |= {name: [own[name] for own in record["shards"]] for name in record["shards"][0]}
    for name, found in places.items():
        load = functools.partial(_read_state, job, parameters[name], [(shards[rank], index) for rank, index in found])
        if wrapped:  # A parameter then has state in more than one layer.
            layer.state[parameters[name]] = load()
        else:
            job.optim.unread[parameters[name]] = layer, load


def _plan_setting(job: Job) -> list[Any]:
    return [_PLANS_VERSION, job.device.type, job.world.size]


def _capture_plans(job: Job, executors: PhaseExecutors) -> dict[str, Any]:
    """With these, a resumed run splits and rounds each batch as the first would have."""

    def history(cache: PlanCache) -> list[dict[str, Any]]:
        return [records.fields(entry, _ENTRY) | {"plan": records.of_plan(entry.plan)} for entry in cache.entries]

    phases = {
        phase: {
            "last": executor.plan and records.of_plan(executor.plan),
            "findings": records.of_findings(job.facts_of(phase)),
            "repertoires": storable({kind: history(cache) for kind, cache in executor.plan_caches.items()}),
        }
        for phase, executor in executors.by_phase.items()
    }
    return {"setting": _plan_setting(job), "budget": job.meter.budget, "phases": phases}


def _restore_plans(job: Job, executors: PhaseExecutors, record: dict[str, Any]) -> None:
    """Under another budget only the last plan is offered, and on other devices none."""
    constraints, plans = executors.planners.constraints, {}
    if executors.given is None and record["setting"] == _plan_setting(job):
        for phase, saved in record["phases"].items():
            with job.in_phase(phase):
                records.restore_findings(job.facts, saved["findings"])
                if plan := records.plan_of(saved["last"], job, constraints):
                    plans[phase] = plan
    if job.world.gather("the budget", job.meter.budget)[0] != record["budget"] and plans:
        executors.given = Plan.of_phases(plans)
    executors.start()
    if executors.given is not None:
        return
    for phase, last in plans.items():
        with job.in_phase(phase):
            for kind, entries in record["phases"][phase]["repertoires"].items():
                found = [(records.plan_of(e["plan"], job, constraints), records.arguments(e, _ENTRY)) for e in entries]
                known = [CachedPlan(each, **history, confirmed=False) for each, history in found if each]
                executors.by_phase[phase].plan_caches[kind] = PlanCache(known)
        if len(plans) > 1:
            executors.planners[phase].keep_as(last)
