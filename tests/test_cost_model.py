"""What a timed trial teaches the cost model, with made-up readings on a host that runs ahead of its device."""

from dataclasses import replace

import pytest
from support import adamw, classes, tower

from lean_trainer import Trainer, _kernels, _torch
from lean_trainer._costs import machine
from lean_trainer._planning.trials import _learn_pace


@pytest.fixture
def candidate_for(pretend_card, monkeypatch):
    def find(*strategies):
        found = []
        monkeypatch.setattr("lean_trainer._planning.race.time_trial", lambda job, each, batch: found.append(each) or 1)
        Trainer(tower(4, 256), optimizer=adamw, strategies=strategies).plan(classes(512)[0], steps=1)
        return found[0]

    monkeypatch.setattr(_torch, "inductor", lambda graph, inputs, options: _torch.unfused(graph, inputs))
    monkeypatch.setattr(_kernels, "has_compiler", lambda device: True)
    monkeypatch.setattr(machine, "_CPU", replace(machine._CPU, asynchronous=True, narrow_slowdown=1))
    machine.machine_for.cache_clear()
    yield find
    machine.machine_for.cache_clear()


@pytest.mark.parametrize(
    ("queueing", "in_forward", "host"),
    [(0.8, 0.8, 0.8), (0.8, 0.3, 0.3), (0.8, 1.5, 0.8), (0.4, 0.2, 0.4)],
    ids=["only just ahead", "held up by a full queue", "held up by a read", "far ahead"],
)
def test_a_step_that_waits_for_the_device_shows_the_hosts_time_too(candidate_for, queueing, in_forward, host):
    candidate = candidate_for("step_in_backward")
    cost, before = candidate.cost, candidate.cost._times()
    total = before.device
    forward = in_forward * total * before.host_forward / before.host
    _learn_pace(candidate.basis.job, candidate, 1, total, queueing * total, forward)
    assert cost._times().host == pytest.approx(host * total)
    assert cost._seconds(updating=False) == pytest.approx(total, rel=0.01)


def test_the_update_keeps_the_eager_pace_beside_compiled_blocks(candidate_for):
    candidate = candidate_for("compile", "step_in_backward")
    cost, timings = candidate.cost, candidate.basis.job.findings.timings

    def update_seconds(eager, compiled):
        timings.paces = {"": (eager, 1.0), "fused": (compiled, 1.0)}
        return cost._seconds() - cost._seconds(updating=False)

    assert update_seconds(100, 200) == pytest.approx(update_seconds(100, 100), rel=0.05)
    assert update_seconds(200, 100) == pytest.approx(2 * update_seconds(100, 100), rel=0.05)


def test_compiling_fuses_no_cast_of_a_weight_away(candidate_for):
    ops = candidate_for("compile", "autocast").basis.profile.trace.ops
    casts = [op for op in ops if op.cast and op.fixed_bytes >= 256 * 256 and not op.scaled_bytes]
    assert len(casts) >= 2 * 4
    assert {(op.launches, op.fixed_bytes) for op in casts} == {(1, casts[0].fixed_bytes)}
