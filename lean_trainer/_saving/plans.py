"""The plans' share of a checkpoint, so that a resumed run cuts and rounds each batch as the first would have."""

from typing import Any

from lean_trainer._job import Job
from lean_trainer._phases import Stepper
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.rules import Rules, conflict, traits_of
from lean_trainer._repertoire import Entry, Repertoire
from lean_trainer._saving.tree import storable
from lean_trainer.strategies.base import Strategy

#: This section follows the planner's own data, and so has a version of its own.
VERSION = 1
_PLAN = (
    "predicted_bytes",
    "predicted_seconds",
    "_grain",
    "_notes",
    "_layout",
    "_retryable",
    "_strained",
    "_repaid_from",
)
_ENTRY = ("planned_for", "fitted", "failed", "small_batches")
_FINDINGS = (
    "double_backward",
    "uneven",
    "widen_frozen",
    "wild_gradients",
    "reads_counts",
    "weighting",
    "smallest_piece",
)


def _fields(value: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name.lstrip("_"): getattr(value, name) for name in names}


def _arguments(record: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: record[name.lstrip("_")] for name in names}


def _record_of(plan: Plan) -> dict[str, Any]:
    strategies = [{"name": s.name, "text": s.describe(), "settings": storable(vars(s))} for s in plan.strategies]
    return _fields(plan, _PLAN) | {"strategies": strategies}


def capture(job: Job, stepper: Stepper) -> dict[str, Any]:
    phases = {
        phase: {
            "last": runner.plan and _record_of(runner.plan),
            "findings": _fields(job.findings_of(phase), _FINDINGS),
            "repertoires": storable(
                {
                    kind: [_fields(entry, _ENTRY) | {"plan": _record_of(entry.plan)} for entry in repertoire.entries]
                    for kind, repertoire in runner.repertoires.items()
                }
            ),
        }
        for phase, runner in stepper.runners.items()
    }
    return {"version": VERSION, "budget": job.meter.budget, "device": job.device.type, "phases": phases}


def _strategy_of(record: dict[str, Any], rules: Rules) -> Strategy | None:
    own = next((s for s in (*rules.required, *rules.optional) if s.name == record["name"]), None)
    if own is None:
        return None
    settings = {key: value for key, value in record["settings"].items() if hasattr(own, key)}
    asked = {
        key: value for key, value in vars(own).items() if key in ("dtype", "rows", "compensated") and value is not None
    }
    strategy = own._with(**settings | asked | {"_fixed": False})
    return strategy if strategy.describe() == record["text"] else None


def _plan_of(record: dict[str, Any] | None, job: Job, rules: Rules) -> Plan | None:
    """None for one that this trainer's arguments rule out."""
    strategies = [_strategy_of(each, rules) for each in record["strategies"]] if record else [None]
    if record is None or None in strategies:
        return None
    plan = Plan(tuple(filter(None, strategies)), **_arguments(record, _PLAN))
    return None if rules.objection(plan) or conflict(plan.strategies, traits_of(job)) else plan


def restore(job: Job, stepper: Stepper, record: dict[str, Any]) -> None:
    """Under another budget only the last plan is offered, and on another kind of device none."""
    rules, usable = (
        stepper.planners.rules,
        stepper.given is None and (record["version"], record["device"]) == (VERSION, job.device.type),
    )
    last = {}
    for phase, saved in record["phases"].items():
        with job.phase(phase):
            if usable:
                vars(job.findings).update(_arguments(saved["findings"], _FINDINGS))
                last[phase] = _plan_of(saved["last"], job, rules)
    plans = {phase: plan for phase, plan in last.items() if plan}
    if plans and record["budget"] != job.meter.budget:
        stepper.given = Plan._of_phases(plans)
    stepper.make_runners()
    if stepper.given is not None:
        return
    for phase, plan in plans.items():
        with job.phase(phase):
            for kind, entries in record["phases"][phase]["repertoires"].items():
                found = [(_plan_of(entry["plan"], job, rules), _arguments(entry, _ENTRY)) for entry in entries]
                known = [Entry(each, **history, confirmed=False) for each, history in found if each]
                stepper.runners[phase].repertoires[kind] = Repertoire(known)
        if len(plans) > 1:
            stepper.planners[phase].keep_as(plan)
