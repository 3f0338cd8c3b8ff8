"""The user's own `torch.compile`, and the operators that rest on it."""

import pytest
import torch
import torch.nn.functional as F
from stand_ins import quick_compiler_fixture  # noqa: F401
from support import classes, compare, compare_on, in_force, tower, with_loss
from torch.nn.attention.flex_attention import flex_attention

from lean_trainer import Trainer


def compiled(function, calls=None):
    def backend(graph, inputs):
        return lambda *args: (calls is None or calls.append(graph), graph(*args))[1]

    return torch.compile(function, backend=backend, fullgraph=True)


def test_a_compiled_loss_trains_and_is_compiled_afterwards():
    calls, batches = [], classes(8)
    loss = compiled(lambda logits, labels: F.cross_entropy(2 * logits, labels), calls)
    with_loss(lambda model, batch: loss(model(batch[0]), batch[1]))(model := tower(1)).fit(batches)
    assert not calls
    loss(model(batches[0][0]), batches[0][1])
    assert len(calls) == 1


def test_a_compiled_block_trains_beneath_the_plans_own_compilation(gpu, quick_compiler):
    halved = compiled(lambda x: x / 2)
    model = tower(3)
    model[1].register_forward_hook(lambda module, inputs, output: halved(output))
    assert "checkpointing" in in_force(compare_on(gpu, model, classes(8), ["checkpointing", "offload_weights"]))

    def loss(model, batch):
        return F.cross_entropy(halved(model(batch[0])), batch[1])

    assert "compile" in in_force(compare_on(gpu, tower(3), classes(8), ["compile"], loss=loss, tolerance=1e-2))


def test_an_optimizer_may_call_compiled_code():
    normalized = compiled(lambda grad: grad / (grad.norm() + 1e-7))

    class Normalizing(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.02})

        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(0.02 * (normalized(parameter.grad) if parameter.ndim == 2 else parameter.grad))

    compare(tower(1), classes(8), optimizer=Normalizing)


def test_a_compiled_block_evaluates_and_predicts():
    model, batches = tower(1), classes(8)
    with torch.no_grad():
        expected = [model(inputs) for inputs, _ in batches]
    model[1].compile(backend="eager", fullgraph=True)
    trainer = Trainer(model, "1GB")
    torch.testing.assert_close(list(trainer.predict([inputs for inputs, _ in batches])), expected)
    loss = F.cross_entropy(torch.cat(expected), torch.cat([labels for _, labels in batches]))
    assert trainer.evaluate(batches)["loss"] == pytest.approx(loss.item())


def attending(x):
    heads = x.view(len(x), 1, 4, -1)
    return flex_attention(heads, heads, heads).reshape(x.shape)


def branching(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("function", "name"), [(attending, "flex_attention"), (branching, "cond")])
def test_a_higher_order_operator_is_refused_by_name(each_device, function, name):
    def loss(model, batch):
        return F.cross_entropy(model(function(batch[0])), batch[1])

    with pytest.raises(NotImplementedError, match=f"calls torch's {name}.*in place of"):
        with_loss(loss)(tower(1)).fit(classes(8))
