"""What a hand-written loop does around the engine's calls works as in a plain loop, or is refused by name."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support import TOLERANCE, adamw, assert_untouched, classes, default_loss, drift, plain_peak, sgd, tower
from torch import nn

from lean_trainer import BudgetError, Engine
from lean_trainer.strategies import Half


def engine_for(model, *args, optimizer=sgd, **options):
    return Engine(model, optimizer(list(model.parameters())), *args, quiet=True, **options)


def test_the_model_stays_plain_after_a_call_inside_unwrapped():
    model, (batch,) = tower(2), classes(8, 1)
    loss = functools.partial(default_loss, model)
    with engine_for(model, strategies=["half"]) as engine:
        engine.step(loss, batch)
        with engine.unwrapped():
            for call in (engine.run, engine.step):
                call(loss, batch)
                assert_untouched(model)
                assert model[0].weight.element_size() == 4
        assert not engine.step(loss, batch).skipped


def test_run_proves_a_split_anew_for_each_call():
    model, (batch,) = tower(2), classes(2048, 1)
    with engine_for(model, plain_peak(model, [batch]) // 8) as engine:
        calls = [lambda part, last=last: last(model(part[0])) for last in (torch.relu, lambda out: out.softmax(0))]
        torch.testing.assert_close(engine.run(calls[0], batch), calls[0](batch))
        with pytest.raises(BudgetError, match="cannot be split"):
            engine.run(calls[1], batch)
        sampled = engine.run(lambda part: model(part[0]).softmax(-1).multinomial(1), batch)
        assert sampled.shape == (2048, 1) and engine.peak_bytes <= engine.budget


@pytest.mark.parametrize(
    "options",
    [
        {"strategies": ["microbatch"], "fidelity": "exact"},
        {"strategies": ["step_in_backward"], "fidelity": "exact", "clip_norm": 0.1},
        {"strategies": [Half(torch.float16, initial_scale=256.0)]},
    ],
)
def test_tensors_outside_the_optimizer_get_their_gradient_once(options):
    model, ((inputs, targets),) = tower(2), classes(32, 1)
    targets[5:18] = -100
    temperature = nn.Parameter(torch.ones(()))

    def loss(batch):
        return F.cross_entropy(model(batch[0]).float() * temperature, batch[1])

    expected = torch.autograd.grad(loss([inputs.requires_grad_(), targets]), [inputs, temperature])
    temperature.grad = torch.ones(())
    with engine_for(model, **options) as engine:
        engine.step(loss, [inputs, targets])
    tolerance = TOLERANCE[options.get("fidelity", "standard")]
    for found, wanted in zip((inputs.grad, temperature.grad - 1), expected, strict=True):
        assert (found - wanted).norm() < tolerance * wanted.norm()


def test_a_batch_that_was_computed_from_the_parameters_is_refused():
    model, ((inputs, targets),) = tower(2), classes(8, 1)
    with engine_for(model) as engine, pytest.raises(ValueError, match="inside the loss"):
        engine.step(functools.partial(default_loss, model), [inputs + model[0].weight[0], targets])


def test_a_second_optimizer_of_the_model_is_refused():
    model, (batch,) = tower(2), classes(8, 1)
    head = sgd(model[0].parameters())
    with Engine(model, sgd(model[1:].parameters()), quiet=True) as engine:
        engine.step(functools.partial(default_loss, model), batch)
        with pytest.raises(RuntimeError, match="all of its optimizers"):
            head.step()
    with pytest.raises(TypeError, match="Give several as"):
        Engine(model, [head, head])


def test_two_engines_train_a_gan_without_zero_grad():
    start = nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": nn.Sequential(nn.Linear(4, 1), nn.Softplus())})
    ours, reference, batches = copy.deepcopy(start), copy.deepcopy(start), torch.randn(3, 8, 4)

    def losses(gan):
        return {
            "critic": lambda noise: (gan.critic(gan.generator(noise).detach()) - gan.critic(noise)).mean(),
            "generator": lambda noise: -gan.critic(gan.generator(noise)).mean(),
        }

    optimizers = {name: sgd(part.parameters()) for name, part in reference.items()}
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(engine_for(part, fidelity="exact")) for name, part in ours.items()}
        for batch in batches:
            for name, loss in losses(ours).items():
                engines[name].step(loss, batch)
                optimizers[name].zero_grad()
                losses(reference)[name](batch).backward()
                optimizers[name].step()
    assert drift(ours, reference, start) < TOLERANCE["exact"]


def test_a_state_dict_that_the_loop_holds_follows_the_weights():
    model, (batch,) = tower(2), classes(8, 1)
    live, before = model[0].state_dict(), model[0].weight.detach().clone()
    with engine_for(model, strategies=["half"]) as engine:
        engine.step(functools.partial(default_loss, model), batch)
        assert torch.equal(live["weight"], model[0].weight) and not torch.equal(live["weight"], before)
        assert model[-1].weight.element_size() == 2


def test_a_device_context_may_surround_a_step():
    model, batches = tower(2), classes(8, 2)
    with engine_for(model, strategies=["half"]) as engine:
        for batch in batches:
            with torch.device("cpu"):
                engine.step(functools.partial(default_loss, model), batch)
            assert model[0].weight.dtype is torch.float32
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_the_state_dict_of_a_replaced_optimizer_is_refused():
    model, (batch,) = tower(2), classes(8, 1)
    optimizer = adamw(model.parameters())
    with Engine(model, optimizer, strategies=["factored_optimizer"], fidelity="any", quiet=True) as engine:
        engine.step(functools.partial(default_loss, model), batch)
        with pytest.raises(RuntimeError, match=r"engine\.state_dict"):
            optimizer.state_dict()


def test_a_refused_batch_is_no_part_of_the_peak():
    model, (small,), (large,) = tower(1), classes(8, 1), classes(2048, 1)
    loss = functools.partial(default_loss, model)
    budget = 2 * plain_peak(model, [small])
    with engine_for(model, budget, fidelity="exact", exclude=["microbatch", "tiling"]) as engine:
        with pytest.raises(BudgetError):
            engine.step(loss, large)
        engine.step(loss, small)
    assert engine.peak_bytes <= engine.budget


def test_an_optimizer_from_a_function_is_built_once():
    model = tower(1)
    engine = Engine(model, sgd, quiet=True)
    optimizer = engine.optimizer
    model.append(nn.PReLU().requires_grad_(False))
    with engine:
        assert engine.optimizer is optimizer
