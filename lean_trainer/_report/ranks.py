"""Gathers every rank's measured figures. All ranks must ask at once."""

from collections.abc import Iterable
from dataclasses import replace

from lean_trainer._job import Job
from lean_trainer._memory.meter import Reading
from lean_trainer._ranks.strays import find_strays
from lean_trainer._report.figures import Account, Rank


def this_rank(job: Job, usage: Reading) -> Rank:
    return Rank(job.world.rank, str(job.device), job.meter.budget, replace(usage))


def of_fit(job: Job) -> tuple[Rank, ...]:
    return _everyone(job, "the end of a fit", job.meter.highest)


def of_trials(job: Job, accounts: Iterable[Account | None]) -> tuple[Rank, ...]:
    trials = (account.trial.usage for account in accounts if account)
    return _everyone(job, "the end of planning", max(trials, key=lambda usage: usage.peak, default=job.meter.highest))


def _everyone(job: Job, topic: str, usage: Reading) -> tuple[Rank, ...]:
    own = replace(this_rank(job, usage), strays=tuple(find_strays(job.world, job.device)))
    return tuple(job.world.gather(topic, own))
