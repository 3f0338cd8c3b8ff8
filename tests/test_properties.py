"""Generated runs either equal the plain loop inside their budget, or are refused before any update."""

import copy

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st
from support import (
    ALL_SAVERS,
    TOLERANCE,
    Fault,
    Residual,
    adamw,
    assert_same_bits,
    assert_untouched,
    drift,
    plain_loop,
    plain_peak,
    seed,
    sgd,
    with_loss,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lean_trainer import BudgetError

SETTINGS = settings(
    max_examples=30, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


LAYERS = {
    "linear": lambda: nn.Linear(16, 16),
    "tanh": nn.Tanh,
    "in place": lambda: nn.Sequential(nn.Linear(16, 16), nn.ELU(inplace=True)),
    "residual": lambda: Residual(16),
    "dropout": lambda: Residual(16, nn.Dropout(0.2)),
    "layernorm": lambda: nn.LayerNorm(16),
    "batchnorm": lambda: Residual(16, nn.BatchNorm1d(64)),
    "coupled": lambda: Residual(16, Centre()),
    "frozen": lambda: Residual(16).requires_grad_(False),
}
LOSSES = {
    "mean": lambda z, y: F.cross_entropy(z, y),
    "sum": lambda z, y: F.cross_entropy(z, y, reduction="sum") / 64,
    "weighted": lambda z, y: F.cross_entropy(z, y, weight=torch.arange(1.0, 49), label_smoothing=0.1),
    "two terms": lambda z, y: F.cross_entropy(z, y) + z.square().mean(),
    "root": lambda z, y: F.cross_entropy(z, y).sqrt(),
}


@st.composite
def runs(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    layers = [LAYERS[name]() for name in draw(st.lists(st.sampled_from([*LAYERS, "residual"]), min_size=2, max_size=7))]
    model = nn.Sequential(nn.Linear(8, 16), *layers, *layers[: draw(st.integers(0, 1))], nn.Linear(16, 48))
    batches = []
    for rows in draw(st.lists(st.integers(8, 200), min_size=3, max_size=3)):
        labels = torch.randint(48, (rows,))
        labels[2 : 2 + draw(st.integers(0, 1)) * rows // 2] = -100
        batches.append((torch.randn(rows, 8), labels))
    head = LOSSES[draw(st.sampled_from(list(LOSSES)))]
    options = {"optimizer": draw(st.sampled_from([sgd, adamw])), "clip_norm": draw(st.sampled_from([None, 0.1]))}
    strategies = draw(st.lists(st.sampled_from(ALL_SAVERS), unique=True, max_size=2))
    return model, batches, lambda m, batch: head(m(batch[0]), batch[1]), options, strategies


def assert_is_plain_loop(model, start, batches, loss, options):
    if not batches:
        assert_same_bits(model, start)
        return
    reference = copy.deepcopy(start)
    plain_loop(reference, batches, loss, **options)
    assert drift(model, reference, start) < TOLERANCE["exact"]
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=1e-3, atol=1e-5)
    assert_untouched(model)


@SETTINGS
@given(runs(), st.floats(0.4, 1.3))
def test_any_budget(run, share):
    start, batches, loss, options, strategies = run
    model, trainer = copy.deepcopy(start), None
    budget = int(share * plain_peak(start, batches, loss=loss, **options))
    try:
        trainer = with_loss(loss)(model, budget, fidelity="exact", strategies=strategies, **options)
        seed(1)
        assert trainer.fit(batches).peak_bytes <= budget
        assert trainer.state.step == 3
    except BudgetError as error:
        assert error.minimum_bytes > budget
    except ValueError as error:
        assert any(name in str(error) for name in strategies)
    event(f"steps: {trainer and trainer.state.step}")
    assert_is_plain_loop(model, start, batches[: trainer.state.step if trainer else 0], loss, options)


class FailingOperator(TorchDispatchMode):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and not op._schema.is_mutable and op.namespace == "aten":  # Those that allocate.
            self.fault.strike()
        return op(*args, **(kwargs or {}))


@SETTINGS
@given(runs(), st.integers(1, 150))
def test_running_out_of_memory_at_any_operator(run, call):
    start, batches, loss, options, strategies = run
    model, fault = copy.deepcopy(start), Fault(step=1, call=call)
    try:
        trainer = with_loss(loss)(model, fidelity="exact", strategies=strategies, callbacks=[fault], **options)
        seed(1)
        with FailingOperator(fault):
            trainer.fit(batches)
    except ValueError as error:
        assert any(name in str(error) for name in strategies)
        return
    except RuntimeError as error:
        assert "after its update had begun" in str(error)
        return
    event(f"struck: {fault.struck}")
    assert_is_plain_loop(model, start, batches, loss, options)
