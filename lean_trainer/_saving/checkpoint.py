"""What a checkpoint holds, and the order in which a run takes it back."""

import dataclasses
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lean_trainer import _checks, _dice
from lean_trainer._encoding.tensor_file import Source, TensorFile, write_file, write_tensors
from lean_trainer._encoding.tree import Unstorable, decode, encode, storable
from lean_trainer._job import Job
from lean_trainer._memory import link
from lean_trainer._optim.scale import LossScale
from lean_trainer._saving import folder, model, optimizers, plans
from lean_trainer.strategies._registry import named
from lean_trainer.strategies.ladder import replacement_by

if TYPE_CHECKING:
    from lean_trainer._run import Run

#: On the CPU, state above this share of the budget stays in its file while the run is planned.
_EARLY_SHARE = 0.25


def own_state(name: str, state: Any, tensors: dict[str, Source]) -> Any:
    try:
        return encode(state, tensors)
    except Unstorable as error:
        raise TypeError(
            f"The state_dict of {name} holds {error}, which a checkpoint cannot store without running code to load "
            "it. Use tensors, arrays, numbers, strings, and lists or dicts of them."
        ) from None


def write(run: "Run", place: Path) -> folder.Listing:
    """This rank's files. Rank 0 has the model too."""
    job, tensors = run.job, dict[str, Source]()
    list(job.arriving_state())
    record, weights = model.capture(job, run.changes) if job.world.leads else (None, {})
    rung = run.stepper.planners[None].permanent
    states: list[Any] = []

    def later(state: Any) -> tuple[int, int]:
        states.append(encode(state, tensors))
        return job.world.rank, len(states) - 1

    schedules = {phase: own.state_dict() for phase, own in run.schedules.each.items() if own.scheduler is not None}
    sections = {
        "state": dataclasses.asdict(job.state) | {"metrics": storable(job.state.metrics)},
        "run": run.state_dict(),
        "updates": job.updates,
        "loss_scale": job.loss_scale and dataclasses.asdict(job.loss_scale),
        "model": record,
        "optimizer": {
            "kinds": optimizers.kinds(job),
            "replacement": rung and rung.name,
            "layers": optimizers.capture(job, replacement_by(rung), later),
        },
        "schedules": {phase: state | {"state": storable(state["state"])} for phase, state in schedules.items()},
        "plans": plans.capture(job, run.stepper),
        "step_state": run.step_state.capture(),
        "data": run.feed.position(),
        "generators": _dice.states(_dice.of_training(job)),
    }
    try:
        content = {name: encode(section, tensors) for name, section in sections.items()}
    except Unstorable as error:
        raise TypeError(
            f"The state of the optimizer, the loader or a module holds {error}, which a checkpoint cannot store. "
            "Keep it as tensors, arrays, numbers and strings."
        ) from None
    content["optimizer_states"] = states
    content["callbacks"] = {
        name: own_state(name, owner.state_dict(), tensors) for name, owner in run.hooks.stateful().items()
    }
    content["callbacks_before_epoch"] = {
        name: own_state(name, state, tensors) for name, state in run.before_epoch.items()
    }
    text, tensor_file = folder.shard_files(job.world.rank)
    listing = {folder.WEIGHTS: write_tensors(place / folder.WEIGHTS, weights)} if job.world.leads else {}
    listing[tensor_file] = write_tensors(place / tensor_file, tensors)
    return listing | {text: write_file(place / text, [json.dumps(content, allow_nan=False).encode()])}


class _Shard:
    def __init__(self, path: Path, rank: int, files: ExitStack) -> None:
        text, tensors = folder.shard_files(rank)
        self.content = json.loads((path / text).read_bytes())
        self.tensors = TensorFile(files.enter_context((path / tensors).open("rb")))

    def __getitem__(self, section: str) -> Any:
        return decode(self.content[section], self.tensors)

    def optimizer_state(self, index: int) -> Any:
        return decode(self.content["optimizer_states"][index], self.tensors)


class Checkpoint:
    """One that is whole. Its files stay open for as long as `files` does."""

    def __init__(self, path: Path, job: Job, files: ExitStack) -> None:
        self.path = path
        #: Whether it has been found to suit the trainer.
        self.accepted = False
        self._manifest = folder.manifest_of(path)
        self._weights = TensorFile(files.enter_context((path / folder.WEIGHTS).open("rb")))
        self._shards = [_Shard(path, rank, files) for rank in range(self._manifest["ranks"])]
        # A rank that the first run did not have goes on from rank 0's place, with draws of its own.
        is_new = job.world.rank >= len(self._shards)
        self._own = self._shards[0 if is_new else job.world.rank]
        self._fresh_draws = _dice.states(_dice.of_training(job)) if is_new else None

    def __getitem__(self, section: str) -> Any:
        return (self._own if section == "data" else self._shards[0])[section]

    def check(self, run: "Run") -> None:
        """Raises if it is another model's or another optimizer's, before anything has been overwritten."""
        job, saved, rules = run.job, self["optimizer"], run.stepper.planners.rules
        model.shape_lazy_layers(job, record := self["model"])
        if not job.weights.any_lazy():
            job.optimizer()
        if fault := model.mismatch(job, record):
            raise ValueError(
                f"The checkpoint {self.path} is of another model: {fault}. Build the model as that run did, or leave "
                "resume= out."
            )
        fault = optimizers.mismatch(job, saved["kinds"], saved["layers"])
        own = run.stepper.planners[None].permanent
        if saved["replacement"] != (own and own.name):
            allowed = rules.fidelity == "any" or (rules.fidelity == "auto" and not job.own_optimizer)
            if own or job.updates or not allowed or saved["replacement"] in rules.excluded:
                used = saved["replacement"] or "the optimizer itself"
                fault = f"its plan used {used}, which this trainer's arguments rule out"
        if fault:
            raise ValueError(
                f"The checkpoint {self.path} does not suit this optimizer: {fault}. Use that run's arguments."
            )

    def restore_hooks(self, owners: Mapping[str, Any], section: str) -> None:
        for name, owner in owners.items():
            if name in self._own.content[section]:
                state = decode(self._own.content[section][name], self._own.tensors)
                getattr(owner, "_adopt_state", owner.load_state_dict)(state)

    def restore(self, run: "Run") -> None:
        job, saved = run.job, self["optimizer"]
        job.release()
        model.restore(job, run.changes, self["model"], self._weights)
        job.name = self._manifest["run"]
        job.sharded = False
        job.updates, job.loss_scale = self["updates"], self["loss_scale"] and LossScale(**self["loss_scale"])
        rung = named(saved["replacement"]) if saved["replacement"] else None
        optimizers.add_groups(job, saved["layers"])
        job.optimizer_facts()  # Now, since a state that is partly read would mislead the probe.
        run.start_schedules()
        for shard in self._shards[1:]:
            for layer, part in zip(saved["layers"], shard["optimizer"]["layers"], strict=True):
                layer["state"] |= part["state"]
        optimizers.restore(
            job, replacement_by(rung), saved["layers"], lambda at: self._shards[at[0]].optimizer_state(at[1])
        )
        for phase, state in self["schedules"].items():
            if phase in run.schedules.each and not run.schedules.each[phase].load_state_dict(state):
                warnings.warn("The checkpoint has another kind of scheduler, so this one starts anew.", stacklevel=2)
        if job.updates:
            for phase in job.phases():
                run.stepper.planners[phase].keep_optimizer([rung] if rung else [])
        plans.restore(job, run.stepper, self["plans"])
        # A profile has no room beside the state, and the plan may want it in fewer bits.
        size = sum(listed["bytes"] for name, listed in self._manifest["files"].items() if name != folder.WEIGHTS)
        if job.world.size == 1 and (link.is_remote(job.device) or size <= _EARLY_SHARE * job.meter.room):
            list(job.arriving_state())
        if unmatched := self._own.content["callbacks"].keys() ^ run.hooks.stateful().keys():
            names = ", ".join(sorted(unmatched))
            warnings.warn(
                f"Either this run or its checkpoint lacks {names}, so that state is not resumed.", stacklevel=2
            )
        if "step_state" in self._own.content:
            run.step_state.restore(self._own["step_state"])
        self.restore_hooks(run.hooks.stateful(), "callbacks")
        _dice.restore(_dice.of_training(job), self._fresh_draws or self._own["generators"])


@contextmanager
def resuming(job: Job, resume: object) -> Iterator[Checkpoint | None]:
    """Sets the counters at once, for `on_fit_start`, and takes that back if the checkpoint does not suit."""
    path = None
    if resume is not None:
        where = _checks.as_path("resume=", resume)
        path = job.world.gather("a checkpoint", folder.newest_whole(where) if job.world.leads else None)[0]
    if path is None:
        if resume is not None and job.world.leads:
            warnings.warn(f"There is no checkpoint in {resume}, so training starts afresh.", stacklevel=5)
        yield None
        return
    before = dict(vars(job.state))
    with ExitStack() as files:
        checkpoint = Checkpoint(path, job, files)
        try:
            vars(job.state).update(checkpoint["state"])
            yield checkpoint
        finally:
            if not checkpoint.accepted:
                vars(job.state).update(before)
