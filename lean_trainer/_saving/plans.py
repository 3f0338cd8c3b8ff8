"""The plans' share of a checkpoint, so that a resumed run cuts and rounds each batch as the first would have."""

from typing import Any

from lean_trainer._encoding.tree import storable
from lean_trainer._job import Job
from lean_trainer._phases import Stepper
from lean_trainer._planning import records
from lean_trainer._planning.plan import Plan
from lean_trainer._repertoire import Entry, Repertoire

#: This section follows the planner's own data, and so has a version of its own.
VERSION = 1
_ENTRY = ("planned_for", "fitted", "failed", "small_batches")


def _setting(job: Job) -> list[Any]:
    return [VERSION, job.device.type, job.world.size]


def capture(job: Job, stepper: Stepper) -> dict[str, Any]:
    def history(repertoire: Repertoire) -> list[dict[str, Any]]:
        return [records.fields(entry, _ENTRY) | {"plan": records.of_plan(entry.plan)} for entry in repertoire.entries]

    phases = {
        phase: {
            "last": runner.plan and records.of_plan(runner.plan),
            "findings": records.of_findings(job.findings_of(phase)),
            "repertoires": storable({kind: history(repertoire) for kind, repertoire in runner.repertoires.items()}),
        }
        for phase, runner in stepper.runners.items()
    }
    return {"setting": _setting(job), "budget": job.meter.budget, "phases": phases}


def restore(job: Job, stepper: Stepper, record: dict[str, Any]) -> None:
    """Under another budget only the last plan is offered, and on other devices none."""
    rules, plans = stepper.planners.rules, {}
    if stepper.given is None and record["setting"] == _setting(job):
        for phase, saved in record["phases"].items():
            with job.phase(phase):
                records.restore_findings(job.findings, saved["findings"])
                if plan := records.plan_of(saved["last"], job, rules):
                    plans[phase] = plan
    if job.world.gather("the budget", job.meter.budget)[0] != record["budget"] and plans:
        stepper.given = Plan._of_phases(plans)
    stepper.make_runners()
    if stepper.given is not None:
        return
    for phase, last in plans.items():
        with job.phase(phase):
            for kind, entries in record["phases"][phase]["repertoires"].items():
                found = [(records.plan_of(e["plan"], job, rules), records.arguments(e, _ENTRY)) for e in entries]
                known = [Entry(each, **history, confirmed=False) for each, history in found if each]
                stepper.runners[phase].repertoires[kind] = Repertoire(known)
        if len(plans) > 1:
            stepper.planners[phase].keep_as(last)
