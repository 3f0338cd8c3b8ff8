"""What a checkpoint holds, and the order in which a run takes it back."""

import dataclasses
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lean_trainer import _checks, _dice
from lean_trainer._job import Job, Replacement
from lean_trainer._memory import link
from lean_trainer._optim.scale import LossScale
from lean_trainer._saving import folder, model, optimizers, plans
from lean_trainer._saving.tensor_file import Source, TensorFile, write_file, write_tensors
from lean_trainer._saving.tree import Unstorable, decode, encode, storable
from lean_trainer.strategies._registry import named
from lean_trainer.strategies.base import Strategy

if TYPE_CHECKING:
    from lean_trainer._run import Run

#: On the CPU, state above this share of the budget stays in its file while the run is planned.
_EARLY_SHARE = 0.25


def _replacement(strategy: Strategy | None) -> Replacement | None:
    return getattr(strategy, "_replace", None)


def own_state(name: str, state: Any, tensors: dict[str, Source]) -> Any:
    try:
        return encode(state, tensors)
    except Unstorable as error:
        raise TypeError(
            f"The state_dict of {name} holds {error}, which a checkpoint cannot store without running code to load "
            "it. Use tensors, arrays, numbers, strings, and lists or dicts of them."
        ) from None


def write(run: "Run", place: Path) -> folder.Listing:
    job, tensors = run.job, dict[str, Source]()
    list(job.arriving_state())
    record, weights = model.capture(job, run.changes)
    rung = run.stepper.planners[None].permanent
    states: list[Any] = []

    def later(state: Any) -> int:
        states.append(encode(state, tensors))
        return len(states) - 1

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
            "layers": optimizers.capture(job, _replacement(rung), later),
        },
        "schedules": {phase: state | {"state": storable(state["state"])} for phase, state in schedules.items()},
        "plans": plans.capture(job, run.stepper),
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
    return {
        folder.WEIGHTS: write_tensors(place / folder.WEIGHTS, weights),
        folder.TENSORS: write_tensors(place / folder.TENSORS, tensors),
        folder.STATE: write_file(place / folder.STATE, [json.dumps(content, allow_nan=False).encode()]),
    }


class Checkpoint:
    """One that is whole. Its files stay open for as long as `files` does."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        self.path = path
        #: Whether it has been found to suit the trainer.
        self.accepted = False
        self._content = json.loads((path / folder.STATE).read_bytes())
        self._weights, self._tensors = (
            TensorFile(files.enter_context((path / name).open("rb"))) for name in (folder.WEIGHTS, folder.TENSORS)
        )

    def __getitem__(self, section: str) -> Any:
        return decode(self._content[section], self._tensors)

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
            if name in self._content[section]:
                state = decode(self._content[section][name], self._tensors)
                getattr(owner, "_adopt_state", owner.load_state_dict)(state)

    def restore(self, run: "Run") -> None:
        job, saved = run.job, self["optimizer"]
        job.release()
        model.restore(job, run.changes, self["model"], self._weights)
        job.name = folder.run_of(self.path) or job.name
        job.updates, job.loss_scale = self["updates"], self["loss_scale"] and LossScale(**self["loss_scale"])
        rung = named(saved["replacement"]) if saved["replacement"] else None
        optimizers.add_groups(job, saved["layers"])
        job.optimizer_facts()  # Now, since a state that is partly read would mislead the probe.
        run.start_schedules()
        states = self._content["optimizer_states"]
        optimizers.restore(job, _replacement(rung), saved["layers"], lambda at: decode(states[at], self._tensors))
        for phase, state in self["schedules"].items():
            if phase in run.schedules.each and not run.schedules.each[phase].load_state_dict(state):
                warnings.warn("The checkpoint has another kind of scheduler, so this one starts anew.", stacklevel=2)
        if job.updates:
            for phase in job.phases():
                run.stepper.planners[phase].keep_optimizer([rung] if rung else [])
        plans.restore(job, run.stepper, self["plans"])
        # A profile has no room beside the state, and the plan may want it in fewer bits.
        size = (self.path / folder.TENSORS).stat().st_size
        if link.is_remote(job.device) or size <= _EARLY_SHARE * job.meter.room:
            list(job.arriving_state())
        if unmatched := self._content["callbacks"].keys() ^ run.hooks.stateful().keys():
            names = ", ".join(sorted(unmatched))
            warnings.warn(
                f"Either this run or its checkpoint lacks {names}, so that state is not resumed.", stacklevel=2
            )
        self.restore_hooks(run.hooks.stateful(), "callbacks")
        _dice.restore(_dice.of_training(job), self["generators"])


@contextmanager
def resuming(job: Job, resume: object) -> Iterator[Checkpoint | None]:
    """Sets the counters at once, for `on_fit_start`, and takes that back if the checkpoint does not suit."""
    path = None if resume is None else folder.newest_whole(_checks.as_path("resume=", resume))
    if path is None:
        if resume is not None:
            warnings.warn(f"There is no checkpoint in {resume}, so training starts afresh.", stacklevel=5)
        yield None
        return
    before = dict(vars(job.state))
    with ExitStack() as files:
        checkpoint = Checkpoint(path, files)
        try:
            vars(job.state).update(checkpoint["state"])
            yield checkpoint
        finally:
            if not checkpoint.accepted:
                vars(job.state).update(before)
