"""Planning runs the user's code no more often than it must, and says what it is doing meanwhile."""

import copy
import io
import queue
import threading
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from internals import (
    FEWEST_FLOPS,
    HOST_MEMORY,
    LOCKED_BYTES,
    LONG_STEP,
    SEARCH_SPACE_RATES,
    SLOW_TO_CONVERT,
    SLOW_TO_PROFILE,
    STATUS_DELAY,
    STATUS_REFRESH,
    host,
    is_private_queue,
    time_model,
)
from support import (
    Doubled,
    Language,
    Outside,
    Residual,
    classes,
    default_loss,
    flat,
    sgd,
    tokens,
    tower,
    values,
    with_loss,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lean_trainer import BudgetError, Engine, Trainer


def counting(calls):
    def loss(model, batch):
        calls.append(1)
        return default_loss(model, batch)

    return with_loss(loss)


def logged(caplog, start):
    return [message for message in caplog.messages if message.startswith(start)]


class Screen(io.StringIO):
    """A user's own stream, which holds up the thread that writes the awaited text."""

    def __init__(self, awaited, *, terminal):
        super().__init__()
        self.isatty, self.awaited = lambda: terminal, awaited
        self.shown, self.read = threading.Event(), threading.Event()

    def write(self, text):
        if self.awaited in text:
            self.shown.set()
            self.read.wait(30)
        return super().write(text)


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("kind", [Trainer, Engine])
def test_a_long_wait_is_shown_while_it_lasts(monkeypatch, kind, terminal):
    screen, private = Screen("profiling the plain step (", terminal=terminal), Outside()
    monkeypatch.setattr("sys.stderr", screen)
    for name in (STATUS_DELAY, *STATUS_REFRESH):
        monkeypatch.setattr(name, 0.01)

    def slow_loss(model, batch):
        assert screen.shown.wait(30)
        private.append(is_private_queue(queue.Queue()))
        screen.read.set()
        return default_loss(model, batch)

    model, batch = tower(1), classes(8)[0]
    if kind is Trainer:
        with_loss(slow_loss)(model).plan(batch)
    else:
        with Engine(model, sgd) as engine:
            engine.step(lambda batch: slow_loss(model, batch), batch)
    text = screen.getvalue()
    assert "Planning for " in text and all(private.take())
    assert ("\n" not in text and not text.split("\r")[-2].strip()) if terminal else "\r" not in text
    assert not any("status" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize(("quiet", "delay"), [(True, 0), (False, 3600)])
def test_a_short_or_quiet_wait_is_not_shown(monkeypatch, capsys, quiet, delay):
    monkeypatch.setattr(STATUS_DELAY, delay)
    Trainer(tower(1), quiet=quiet).fit(classes(8, count=1))
    assert not capsys.readouterr().err


def test_a_refusal_takes_no_more_passes_than_two_plans():
    calls, batch = Outside(), classes(128)[0]
    options = {"fidelity": "exact", "exclude": ["microbatch"]}
    with pytest.raises(BudgetError) as refusal:
        counting(calls)(tower(2), "2kB", **options).plan(batch)
    refusing = len(calls.take())
    counting(calls)(tower(2), refusal.value.minimum_bytes, **options).plan(batch)
    assert refusing <= 2 * len(calls)


def test_microbatches_are_not_tried_where_two_rows_have_no_room_for_the_comparison(caplog):
    model, batch = Language(4096), tokens(2, 64, 4096)[0]
    one_row = Trainer(model, fidelity="exact", strategies=["microbatch"]).plan(batch).predicted_bytes
    with caplog.at_level("DEBUG", "lean_trainer"):
        plan = Trainer(model, int(1.1 * one_row), fidelity="exact").plan(batch)
    assert "chunked_loss" in {strategy.name for strategy in plan.strategies}
    assert len(logged(caplog, "tried")) == 1


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and args[0].is_cpu
        return op(*args, **(kwargs or {}))


def test_a_profile_is_the_same_without_repeating_large_products(monkeypatch):
    def planned():
        with Products() as products:
            return Trainer(tower(4), "300kB", fidelity="exact", exclude=["microbatch"]).plan(batch), products.count

    batch = classes()[0]
    plan, every = planned()
    monkeypatch.setattr(FEWEST_FLOPS, 0)
    same, fewer = planned()
    assert (same, str(same.memory)) == (plan, str(plan.memory))
    assert fewer < every


def test_a_profile_on_the_host_computes_no_large_product(pretend_gpu, monkeypatch):
    def minimum():
        with pytest.raises(BudgetError) as refusal, Products() as products:
            Trainer(flat(256, 2), "2kB", fidelity="exact", exclude=["tiling"]).plan(values(64, 256)[0])
        return refusal.value.minimum_bytes, products.count

    computed, count = minimum()
    monkeypatch.setattr(FEWEST_FLOPS, 0)
    assert count and minimum() == (computed, 0)


def test_a_long_steps_second_trial_run_is_its_timing(pretend_gpu, monkeypatch):
    def passes(long_step):
        monkeypatch.setattr(LONG_STEP, long_step)
        calls = Outside()
        trainer = counting(calls)(flat(256, 2), fidelity="exact", strategies=["offload_weights"])
        assert trainer.plan(values(4, 256)[0]).predicted_seconds > 0
        return len(calls)

    # The profile, the check that it repeats, and the trial's two.
    assert passes(0) == 4 < passes(3600)


def test_no_variant_is_profiled_that_a_leaner_one_with_streamed_weights_rules_out(pretend_gpu, monkeypatch, caplog):
    rates = replace(time_model.rates_of(torch.device("cpu")), flops={32: 1e11, 16: 1e12}, slowdown_16bit=1)
    monkeypatch.setattr(SEARCH_SPACE_RATES, lambda device: rates)
    model = flat(256, 16)
    for parameter in model.parameters():
        parameter.data = host.pinned(parameter.data.bfloat16())
    batch = tuple(tensor.bfloat16() for tensor in values(128, 256)[0])
    with caplog.at_level("DEBUG", "lean_trainer"), pytest.raises(BudgetError):
        Trainer(model, "1.2MB", fidelity="standard", exclude=["tiling", "microbatch", "offload_activations"]).plan(
            batch
        )
    (streamed,) = (line for line in logged(caplog, "profiled") if "offload_weights" in line)
    assert "half" in streamed and streamed.endswith("done")


def test_a_model_that_is_slow_to_profile_gets_the_plainest_and_the_leanest_variant(
    pretend_gpu, pretend_rates, monkeypatch, caplog
):
    pretend_rates(flops={32: 1e9, 16: 1e12}, slowdown_16bit=1, asynchronous=True)
    monkeypatch.setattr(SLOW_TO_PROFILE, 0)
    with caplog.at_level("DEBUG", "lean_trainer"):
        Trainer(Language()).plan(tokens()[0], steps=1)
    first, second = logged(caplog, "profiled")
    assert "autocast" in first and "half" in second and "chunked_loss" in second


@pytest.mark.parametrize(("budget", "profiles"), [("1GB", 2), ("2MB", 1)])
def test_a_large_model_that_is_short_of_room_is_profiled_once(pretend_rates, monkeypatch, caplog, budget, profiles):
    pretend_rates(flops={32: 1e9, 16: 1e12}, slowdown_16bit=1, asynchronous=True)
    monkeypatch.setattr(SLOW_TO_CONVERT, 0)
    with caplog.at_level("DEBUG", "lean_trainer"):
        Trainer(Language(depth=8), budget).plan(tokens(16, 64)[0], steps=1)
    first, *others = logged(caplog, "profiled")
    assert "half" in first and "chunked_loss" in first and 1 + len(others) == profiles


def test_what_the_whole_models_tiles_cannot_do_costs_the_blocks_nothing(caplog):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Residual(16) for _ in range(2))
            for name in "abcdef":
                self.add_module(name, nn.Linear(16, 16))

        def forward(self, x):
            for layer in (*self.blocks, *list(self.children())[1:]):
                x = layer(x)
            return x

    trainer = with_loss(lambda model, batch: F.mse_loss(Doubled.apply(model(batch[0])), batch[1]))
    with caplog.at_level("DEBUG", "lean_trainer"):
        trainer(Stack(), "1MB", fidelity="exact", strategies=["tiling"]).plan(values(512, 16)[0], prices=["2kB"])
    profiles = logged(caplog, "profiled (<tiling")
    assert 1 <= sum("custom autograd function" in line for line in profiles) <= 3
    assert not any("each block" in line and "leaves out" in line for line in profiles)


def test_state_that_the_host_cannot_hold_is_refused_before_it_is_read(pretend_gpu, monkeypatch):
    trained, model = flat(64, 2), flat(64, 2)
    start = copy.deepcopy(model.state_dict())
    with Engine(trained, torch.optim.AdamW, quiet=True) as engine:
        engine.step(lambda batch: default_loss(trained, batch), values(4, 64)[0])
    state = engine.state_dict()
    monkeypatch.setattr(HOST_MEMORY, lambda: (sum(p.nbytes for p in model.parameters()), 10**9))
    monkeypatch.setattr(LOCKED_BYTES, lambda: 0)
    with pytest.raises(BudgetError, match=r"does not fit the host's memory: its state needs .* is available"):
        Engine(model, torch.optim.AdamW).load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), start, rtol=0, atol=0)
