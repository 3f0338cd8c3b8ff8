"""`Engine` beneath a hand-written loop trains what the same loop trains without it."""

import copy
import functools
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import (
    TOLERANCE,
    Fault,
    Language,
    Outside,
    adamw,
    assert_same_bits,
    assert_untouched,
    classes,
    default_loss,
    drift,
    flat,
    moved,
    plain_loop,
    plain_peak,
    reference_on,
    seed,
    sgd,
    tokens,
    tower,
    values,
)
from torch import nn

from lean_trainer import BudgetError, Engine


def train(model, batches, budget=None, *, optimizer=sgd, loss=default_loss, between=None, **options):
    seed(1)
    results = []
    with Engine(model, optimizer(list(model.parameters())), budget, quiet=True, **options) as engine:
        for batch in batches:
            results.append(engine.step(lambda part: loss(model, part), batch))
            if between:
                between(engine)
    return engine, results


def names(engine):
    return {strategy.name for strategy in engine.plan.strategies}


def test_the_weights_the_schedule_and_the_results_are_the_plain_loops(capsys):
    start, batches = tower(), classes()
    ours, reference = copy.deepcopy(start), copy.deepcopy(start)
    schedule = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    losses = plain_loop(reference, batches, clip_norm=0.1, scheduler=schedule)
    budget, optimizer = plain_peak(start, batches) // 3, sgd(ours.parameters())
    scheduler, results = schedule(optimizer), []

    def loss(batch):
        return {"loss": default_loss(ours, batch), "mean": batch[0].mean()}

    with warnings.catch_warnings(), Engine(ours, optimizer, budget, clip_norm=0.1, fidelity="exact") as engine:
        warnings.simplefilter("error")
        assert engine.plan is None
        for batch in batches:
            results.append(engine.step(loss, batch))
            scheduler.step()
            optimizer.zero_grad()
    assert drift(ours, reference, start) < TOLERANCE["exact"]
    assert [result.loss for result in results] == pytest.approx(losses, rel=1e-4)
    assert results[0].metrics == {"mean": pytest.approx(batches[0][0].mean().item(), abs=1e-6)}
    assert not any(result.skipped for result in results)
    assert 0 < engine.peak_bytes <= budget and names(engine)
    assert str(engine.plan) in capsys.readouterr().out
    assert all(name in str(engine.memory) for name in names(engine))
    assert_untouched(ours)


@pytest.mark.parametrize("clip_norm", [None, 0.1])
@pytest.mark.parametrize("strategies", [[], ["microbatch"], ["step_in_backward"], ["half", "step_in_backward"]])
def test_the_gradients_norm_is_that_before_clipping(gpu, strategies, clip_norm):
    model, (batch,) = tower(2), classes(64, 1)
    reference = copy.deepcopy(model)
    default_loss(reference, batch).backward()
    fidelity = "standard" if "half" in strategies else "exact"
    _, (result,) = train(model, [batch], optimizer=adamw, strategies=strategies, clip_norm=clip_norm, fidelity=fidelity)
    expected = nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
    assert result.grad_norm == pytest.approx(expected.item(), rel=TOLERANCE[fidelity])


@pytest.mark.parametrize(
    "strategies",
    [
        ["half", "offload_optimizer", "step_in_backward"],
        ["autocast", "checkpointing", "microbatch", "offload_activations"],
        ["chunked_loss", "offload_weights", "state_8bit"],
    ],
)
def test_every_kind_of_strategy_works_between_evaluations_and_saves(gpu, strategies):
    start, batches = Language(vocabulary=2048, width=32), tokens(vocabulary=2048, count=4)
    ours, reference = copy.deepcopy(start), reference_on(gpu, start, batches, optimizer=adamw)
    seen = []

    def between(engine):
        seen.append(engine.run(lambda batch: ours(**batch)["loss"], batches[0]))
        with engine.unwrapped():
            assert_untouched(ours)
            seen.append(copy.deepcopy(ours).cpu())

    engine, _ = train(ours, batches, optimizer=adamw, strategies=strategies, between=between)
    assert drift(ours, reference, start) < TOLERANCE[engine.plan.fidelity]
    assert seen[-2].item() == pytest.approx(default_loss(reference, batches[0]).item(), rel=0.02)
    assert_same_bits(seen[-1], ours)


def test_several_batches_make_one_update_however_many_there_are():
    start, batches = flat(), [values(rows, count=1)[0] for rows in (4, 2, 6, 3, 5, 4)]
    groups = [batches[:1], batches[1:4], batches[4:]]
    ours, reference = copy.deepcopy(start), copy.deepcopy(start)
    plain_loop(reference, [[torch.cat(parts) for parts in zip(*group, strict=True)] for group in groups])
    with Engine(ours, sgd(ours.parameters()), fidelity="exact", quiet=True) as engine:
        for group in groups:
            engine.step(functools.partial(default_loss, ours), *group)
    assert drift(ours, reference, start) < TOLERANCE["exact"]


def test_a_plan_that_steps_in_backward_gives_way_when_batches_are_accumulated():
    start, batches = flat(), values()
    ours, reference = copy.deepcopy(start), copy.deepcopy(start)
    plain_loop(reference, batches[:1])
    with Engine(ours, sgd(ours.parameters()), int(0.8 * plain_peak(start, batches)), fidelity="exact") as engine:
        engine.step(lambda batch: default_loss(ours, batch), batches[0])
        assert "step_in_backward" in names(engine)
        with pytest.raises(BudgetError):
            engine.step(lambda batch: default_loss(ours, batch), *batches[1:])
    assert drift(ours, reference, start) < TOLERANCE["exact"]


def test_what_is_known_of_one_loss_is_not_taken_for_another():
    def mean(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / len(batch[1])

    def over_positives(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / max(200, int((batch[1] > 0).sum()))

    start, batches = tower(), classes(count=4)
    ours, reference, losses = copy.deepcopy(start), copy.deepcopy(start), [mean, over_positives] * 2
    turns = iter(losses)
    plain_loop(reference, batches, loss=lambda model, batch: next(turns)(model, batch))
    with Engine(ours, sgd(ours.parameters()), plain_peak(start, batches) // 2, fidelity="exact") as engine:
        for loss, batch in zip(losses, batches, strict=True):
            engine.step(functools.partial(loss, ours), batch)
    assert drift(ours, reference, start) < TOLERANCE["exact"]


def test_trials_and_retries_leave_no_trace_in_what_a_new_closure_reaches():
    start, batches, fault = tower(), classes(), Fault(0, 20)
    ours, reference, logs = copy.deepcopy(start), copy.deepcopy(start), [[], [], []]
    plain_loop(reference, batches)

    def logging_to(log):
        return lambda batch: log.append("called") or default_loss(ours, batch)

    with Engine(ours, sgd(ours.parameters()), fidelity="exact", exclude=["step_in_backward"]) as engine, fault:
        for at, batch in enumerate(batches):
            fault.remaining = 20 if at == 2 else None
            engine.step(logging_to(logs[at]), batch)
    assert fault.struck and logs == [["called"]] * 3
    assert drift(ours, reference, start) < TOLERANCE["exact"]


@pytest.mark.parametrize("strategies", [["half"], ["half", "offload_weights"]])
def test_code_between_steps_reads_and_writes_the_true_weights(gpu, strategies):
    model, states = flat(), []

    def between(engine):
        with torch.no_grad(), torch.device("cpu"):
            model[0].weight.mul_(1 + 1e-4)
        states.append({name: tensor.clone() for name, tensor in model.state_dict().items()})

    train(model, values(), strategies=strategies, between=between)
    torch.testing.assert_close(states[-1], model.state_dict(), rtol=0, atol=0, check_device=False)
    assert not torch.overrides.has_torch_function((torch.zeros(1),))


def test_weights_that_are_changed_while_unwrapped_train_on(gpu):
    start, batches = flat(), values()
    ours, reference = copy.deepcopy(start), copy.deepcopy(start).to(gpu)
    optimizer = sgd(reference.parameters())
    for batch in batches:
        default_loss(reference, moved(batch, gpu)).backward()
        optimizer.step(), optimizer.zero_grad(), reference[0].weight.data.mul_(0.5)

    def between(engine):
        with engine.unwrapped("cpu"):
            ours[0].weight.data.mul_(0.5)

    train(ours, batches, strategies=["half"], between=between)
    assert drift(ours, reference, start) < 0.01


def test_run_fits_a_batch_that_is_too_large_and_draws_as_a_plain_loop_does():
    model, batches, calls = tower(), classes(16, 1), Outside()
    (large, _), *_ = classes(4096, 1)

    def forward(batch):
        calls.append(torch.is_grad_enabled())
        return model(batch)

    with Engine(model, sgd(model.parameters()), "1MB", fidelity="exact") as engine:
        engine.step(lambda batch: default_loss(model, batch), batches[0])
        output = engine.run(forward, large)
        seed(3)
        draws = [engine.run(lambda batch: torch.rand(2), batches[0]) for _ in range(2)]
        engine.step(lambda batch: default_loss(model, batch), batches[0]), draws.append(torch.rand(2))
    assert engine.peak_bytes <= 10**6 and not output.requires_grad and not any(calls.take())
    assert output.shape == (4096, 4) and model.training
    seed(3)
    torch.testing.assert_close(draws, [torch.rand(2) for _ in range(3)])


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_dict_resumes_to_the_bit(gpu, dtype, inside):
    start, batches = flat().to(dtype), [[t.to(dtype) for t in batch] for batch in values(count=4)]
    options = {"optimizer": adamw, "strategies": ["half", "offload_optimizer", "state_8bit"]}
    whole, first, resumed, file = *(copy.deepcopy(start) for _ in range(3)), io.BytesIO()
    train(whole, batches, **options)
    states = []
    engine, _ = train(first, batches[:2], between=lambda engine: states.append(engine.state_dict()), **options)
    torch.save(states[-1] if inside else engine.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    engine = Engine(resumed, adamw(resumed.parameters()), strategies=options["strategies"], quiet=True)
    inside or engine.load_state_dict(state)
    with engine:
        inside and engine.load_state_dict(state)
        for batch in batches[2:]:
            engine.step(lambda part: default_loss(resumed, part), batch)
    assert_same_bits(resumed, whole)
    assert "not searched for" in str(engine.memory)


def test_a_state_dict_has_the_frozen_tensors_that_changed_and_sets_no_mode():
    start = flat()
    start[0].requires_grad_(False), start.register_buffer("queue", torch.zeros(1 << 15))
    first, resumed = copy.deepcopy(start), copy.deepcopy(start)

    def between(engine):
        first.queue.add_(1), first[0].weight.data.mul_(0.5)

    engine, _ = train(first, values(), between=between)
    first.eval()
    Engine(resumed, sgd).load_state_dict(engine.state_dict())
    assert_same_bits(resumed, first)
    assert resumed.training


def test_a_state_of_another_kind_is_refused_and_changes_nothing():
    model = tower(2)
    before, engine = copy.deepcopy(model), Engine(model, sgd(model.parameters()))
    with pytest.raises(ValueError, match="another model"):
        engine.load_state_dict(train(tower(3), classes(8, 1))[0].state_dict())
    with pytest.raises(ValueError, match=r"Engine\.state_dict"):
        engine.load_state_dict(model.state_dict())
    assert_same_bits(model, before)


def test_a_step_without_a_finite_loss_is_skipped_with_a_warning():
    model, (batch,) = flat(), values(count=1)
    before = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="made no update"):
        _, (result,) = train(model, [(batch[0] * torch.nan, batch[1])])
    assert result.skipped is True
    assert_same_bits(model, before)


def test_what_would_train_wrongly_is_refused_by_name():
    model, (batch,) = tower(2), classes(8, 1)
    optimizer, loss = sgd(model.parameters()), functools.partial(default_loss, model)
    engine = Engine(model, optimizer, strategies=["half"])
    with pytest.raises(RuntimeError, match="with Engine"):
        engine.step(loss, batch)
    with engine:
        engine.step(loss, batch)
        with pytest.raises(RuntimeError, match=r"torch\.autocast"), torch.autocast("cpu"):
            engine.step(loss, batch)
        with pytest.raises(TypeError, match="loss_fn, batch"):
            engine.step(loss(batch))
        with pytest.raises(RuntimeError, match=r"optimizer\.step\(\)"):
            engine.step(lambda part: optimizer.step() or loss(part), batch)
        loss(batch).backward()
        with pytest.raises(RuntimeError, match=r"optimizer\.step\(\)"):
            optimizer.step()
        with pytest.raises(RuntimeError, match=r"backward\(\) outside"):
            engine.step(loss, batch)
        optimizer.zero_grad()
        assert not engine.step(loss, batch).skipped
    before = copy.deepcopy(model)
    loss(batch).backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, before[0].weight)


def test_a_model_under_ddp_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    try:
        wrapped = nn.parallel.DistributedDataParallel(model := tower(1))
        with pytest.raises(ValueError, match="DistributedDataParallel"):
            Engine(wrapped, sgd(model.parameters()))
        with pytest.raises(ValueError, match="DistributedDataParallel"), Engine(model, sgd) as engine:
            engine.step(lambda batch: default_loss(wrapped, batch), classes(8, 1)[0])
    finally:
        torch.distributed.destroy_process_group()
