"""The predicted time, and what made-up readings from a host that runs ahead of its device teach it."""

from itertools import cycle

import pytest
import torch
from internals import (
    HAS_COMPILER,
    INDUCTOR,
    LEARN_PACE,
    TIME_TRIAL,
    TIMED_RUN,
    Lap,
    _learn_pace,
    _torch,
)
from stand_ins import launches_fixture  # noqa: F401
from support import adamw, classes, flat, tower, values
from torch import nn

from lean_trainer import Trainer
from lean_trainer.strategies import Microbatch, Strategy


@pytest.fixture
def candidate_for(pretend_gpu, pretend_rates, monkeypatch):
    def find(*strategies, model=None, batch=None):
        found = []
        monkeypatch.setattr(TIME_TRIAL, lambda job, each, batch: found.append(each) or 1)
        Trainer(model or tower(4, 256), optimizer=adamw, strategies=strategies).plan(batch or classes(512)[0], steps=1)
        return found[0]

    monkeypatch.setattr(INDUCTOR, lambda graph, inputs, options: _torch.unfused(graph, inputs))
    monkeypatch.setattr(HAS_COMPILER, lambda device: True)
    pretend_rates(asynchronous=True, slowdown_16bit=1)
    return find


@pytest.mark.parametrize(
    ("queueing", "in_forward", "host"),
    [(0.8, 0.8, 0.8), (0.8, 0.3, 0.3), (0.8, 1.5, 0.8), (0.4, 0.2, 0.4)],
    ids=["only just ahead", "held up by a full queue", "slow in the forward pass", "far ahead"],
)
def test_a_step_that_waits_for_the_device_shows_the_hosts_time_too(candidate_for, queueing, in_forward, host):
    candidate = candidate_for("step_in_backward")
    cost, before = candidate.cost, candidate.cost.times()
    total = before.device
    forward = in_forward * total * before.host_forward / before.host
    _learn_pace(candidate.profiled.job, candidate, 1, total, queueing * total, forward)
    assert cost.times().host == pytest.approx(host * total)
    assert cost.seconds(updating=False) == pytest.approx(total, rel=0.01)


class Reads(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, x):
        self.read(x.detach())
        return x


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: x[x > 0], torch.nonzero])
@pytest.mark.parametrize("late", [False, True])
def test_waiting_for_a_read_is_not_taken_for_the_hosts_work(candidate_for, read, late):
    model = tower(4, 256).insert(6 * late, Reads(read))
    candidate = candidate_for(model=model)
    cost, before = candidate.cost, candidate.cost.times()
    total = before.device
    _learn_pace(candidate.profiled.job, candidate, 1, total, 0.8 * total, before.forward)
    assert cost.times().host == pytest.approx(before.host if late else 0.8 * total)


def test_a_timed_trial_reports_the_hosts_quickest_forward_pass(pretend_gpu, monkeypatch):
    readings = []
    monkeypatch.setattr(LEARN_PACE, lambda *given: readings.append(given[3:]))
    Trainer(tower(4), optimizer=adamw).plan(classes()[0], steps=1)
    assert readings
    assert all(0 < forward < total and queueing <= total for total, queueing, forward in readings)


@pytest.mark.parametrize("runs", [(0.9, 0.3), (0.3, 0.9)], ids=["cold", "stalled"])
def test_one_slow_run_does_not_set_a_steps_time(pretend_gpu, monkeypatch, runs):
    totals, seconds = [], cycle(runs)
    monkeypatch.setattr(TIMED_RUN, lambda *_: (None, Lap(next(seconds), 0.1, 0.05)))
    monkeypatch.setattr(LEARN_PACE, lambda *given: totals.append(given[3]))
    Trainer(tower(4), optimizer=adamw).plan(classes()[0], steps=1)
    assert set(totals) == {0.3}


def test_copies_cost_something_even_where_compute_hides_them(candidate_for):
    resident = candidate_for("step_in_backward")
    streamed = candidate_for("step_in_backward", "offload_optimizer")
    state = 8 * sum(parameter.numel() for parameter in streamed.profiled.job.optim.trainable())
    assert resident.cost.link_seconds() == 0
    assert streamed.cost.link_seconds() == pytest.approx(state / streamed.profiled.rates.link, rel=0.05)


def test_the_update_keeps_the_eager_pace_beside_compiled_blocks(candidate_for):
    candidate = candidate_for("compile", "step_in_backward")
    cost, timings = candidate.cost, candidate.profiled.job.runtime.timings

    def update_seconds(eager, compiled):
        timings.paces = {"": (eager, 1.0), "fused": (compiled, 1.0)}
        return cost.seconds() - cost.seconds(updating=False)

    assert update_seconds(100, 200) == pytest.approx(update_seconds(100, 100), rel=0.05)
    assert update_seconds(200, 100) == pytest.approx(2 * update_seconds(100, 100), rel=0.05)


def test_compiling_fuses_no_cast_of_a_weight_away(candidate_for):
    ops = candidate_for("compile", "autocast").profiled.profile.trace.ops
    casts = [op for op in ops if op.cast and op.fixed_bytes >= 256 * 256 and not op.scaled_bytes]
    assert len(casts) >= 2 * 4
    assert {(op.launches, op.fixed_bytes) for op in casts} == {(1, casts[0].fixed_bytes)}


def test_a_compiled_block_is_taken_to_keep_only_its_input_and_its_first_products_result(candidate_for):
    def forward_peak(depth):
        return candidate_for("compile", model=tower(depth, 256)).profiled.profile.peaks((), 1.0, "freed")[0]

    assert forward_peak(4) - forward_peak(3) == pytest.approx(512 * (256 + 4 * 256) * 4, rel=0.01)


def test_a_large_offloaded_weight_counts_while_the_backward_pass_holds_it(candidate_for):
    model = nn.Sequential(tower(4, 128, outputs=1024), head := nn.Linear(1024, 4096))
    assert candidate_for("offload_weights", model=model).cost.fetched_bytes()[1] == head.weight.nbytes


@pytest.mark.parametrize("strategies", [[], [Microbatch(rows=64)]], ids=["whole", "in microbatches"])
def test_a_step_of_uneven_batches_is_predicted_for_those_batches(strategies):
    def predicted(*rows):
        trainer = Trainer(tower(4, 256), optimizer=adamw, accumulate=len(rows), strategies=strategies)
        return trainer.fit([classes(count)[0] for count in rows]).plan.predicted_seconds

    small, large = predicted(128, 128, 128, 128), predicted(1024, 1024, 1024, 1024)
    assert large > 2 * small
    assert predicted(128, 1024, 128, 128) == pytest.approx(0.75 * small + 0.25 * large, rel=0.05)


@pytest.mark.filterwarnings("ignore:The memory report lacks")
def test_a_strategy_may_claim_that_a_step_takes_no_time():
    class Free(Strategy):
        name, fidelity = "free", "exact"

        def estimate(self, cost):
            cost.time_factor = 0

    assert Trainer(tower(2), strategies=[Free()]).fit(classes()).plan.predicted_seconds == 0


@pytest.mark.parametrize("name", ["copy_", "_to_copy", "sum", "index", "_scaled_dot_product"])
def test_a_custom_operator_may_have_the_name_of_one_of_torchs(name):
    @torch.library.custom_op(f"namesakes::{name}", mutates_args=("total",))
    def add_up(total: torch.Tensor) -> None:
        total.add_(1)

    class Counts(nn.Linear):
        def forward(self, x):
            add_up(self.calls)
            return super().forward(x)

    model = Counts(8, 4)
    model.register_buffer("calls", torch.zeros(()))
    Trainer(model, accumulate=2).fit(classes(count=4))
    assert model.calls == 4


class Chunks(Trainer):
    def split_batch(self, batch, pieces):
        return list(zip(*(tensor.chunk(pieces) for tensor in batch), strict=True))


@pytest.mark.parametrize("kind", [Trainer, Chunks])
def test_a_first_step_without_rows_is_refused(kind):
    with pytest.raises(ValueError, match=r"has no rows\. Have the loader leave out empty batches"):
        kind(tower(2)).fit(classes(0))


def test_a_split_that_loses_every_row_is_named():
    class Loses(Trainer):
        def split_batch(self, batch, pieces):
            return []

    with pytest.raises(ValueError, match="split_batch gave no microbatch"):
        Loses(tower(2)).fit(classes())


def test_an_offloaded_update_that_a_backward_pass_hides_still_costs_time(candidate_for, pretend_rates):
    pretend_rates(link=2e10)
    cost = candidate_for("step_in_backward", "offload_optimizer").cost
    resident = candidate_for("step_in_backward").cost
    assert cost.link_seconds() < cost.times().backward / 3
    assert 0.2 < (cost.seconds() - resident.seconds()) / cost.link_seconds() < 1


@pytest.mark.parametrize("gpu", ["pretend"], indirect=True)
def test_the_kernels_leaner_update_takes_half_the_slots_and_no_more_copies(candidate_for, launches):
    usual = candidate_for("half", "offload_optimizer", model=flat(256, 16), batch=values(8, 256)[0])
    roomy, lean = (type(usual).of(usual.profiled, usual.strategies, bucketing).cost.update() for bucketing in (1, 2))
    assert lean.resident < 0.6 * roomy.resident
    assert lean.host_seconds < 1.2 * roomy.host_seconds


@pytest.mark.parametrize("gpu", ["pretend"], indirect=True)
def test_the_leaner_update_holds_the_backward_pass_up_for_longer(candidate_for, launches, pretend_rates):
    pretend_rates(asynchronous=True, launch=0.0)
    usual = candidate_for("half", "offload_optimizer", "step_in_backward", model=flat(256, 16), batch=values(8, 256)[0])
    roomy, lean = (type(usual).of(usual.profiled, usual.strategies, bucketing).cost for bucketing in (1, 2))
    assert lean.seconds() > 1.01 * roomy.seconds()
