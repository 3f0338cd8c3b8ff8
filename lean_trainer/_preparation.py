"""Makes a step ready to run under a plan."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from lean_trainer._forward import applied, working_dtypes
from lean_trainer._job import Job
from lean_trainer._memory import link
from lean_trainer._optim import placement
from lean_trainer._optim.fused import FusedAdam, kernels_work
from lean_trainer._optim.layout import Layout
from lean_trainer._optim.lending import Lender
from lean_trainer._optim.portable import make_portable
from lean_trainer._optim.rehearsal import Rehearsal
from lean_trainer._step import Step
from lean_trainer.strategies.base import Strategy


@contextmanager
def prepared(job: Job, strategies: Iterable[Strategy], *, grain: int, trial: bool) -> Iterator[Step]:
    """Puts the weights and the optimizer's state where the plan wants them. They stay there afterwards."""
    with applied(job, strategies, trial=trial) as setup:
        optimizer, facts = job.optimizer(setup._replacement), job.optimizer_facts(setup._replacement)
        dtypes, keeping = working_dtypes(job, setup), setup._keeping

        order = job.owned(job.update_order()) if keeping.sharded else job.update_order()
        if keeping.sharded and not trial:
            job.shed_state(optimizer)
        aside = set(job.trainable()).difference(order) if trial and link.is_remote(job.device) else set()
        placement.set_aside(optimizer, aside)

        def lay_out() -> Layout:
            return Layout(order, facts, dtypes, job.device, grain=grain, keeping=keeping)

        layout = lay_out()
        if layout.fused and not kernels_work(layout, job.device):
            layout = lay_out()
        if layout.packed and not trial:
            make_portable(optimizer)
        placement.make_room(optimizer, layout, trial=trial)
        # A trial leaves the master bits on the host and as wide as they are, since it must lose none.
        near = () if trial else set(layout.parameters) - layout.offloaded
        job.weights.arrange(
            job.device, dtypes, near=near, away=keeping.absent, compensated=None if trial else keeping.compensated
        )
        with job.meter.committed():
            for parameter, state in () if trial else job.arriving_state():
                placement.conform(state, parameter, layout, trial=False)
        placement.place(optimizer, layout, job.device, aside)
        if trial or not (job.state.phase and job.updates):  # That would slow every turn down.
            job.meter.tidy()
        kind = Rehearsal if trial else FusedAdam if layout.fused else Lender
        updater = kind(optimizer, layout, job.weights, job.device, in_backward=setup._in_backward)
        with closing(updater), closing(Step(job, setup, updater)) as step:
            yield step
