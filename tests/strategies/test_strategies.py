"""Each strategy alone against a plain loop: less memory, and the right weights."""

import copy
import itertools
import pickle
from contextlib import contextmanager

import pytest
import torch
from internals import native_dtype, registered
from support import (
    ALL_SAVERS,
    Language,
    Outside,
    adamw,
    assert_same_bits,
    classes,
    compare,
    default_loss,
    flat,
    tokens,
    tower,
    values,
)
from torch import nn

from lean_trainer import Trainer
from lean_trainer.callbacks import Callback
from lean_trainer.strategies import Autocast, Half, Microbatch, Strategy, register


@pytest.mark.parametrize("name", ["checkpointing", "microbatch"])
def test_activation_savers(name):
    run = compare(tower(), classes(), strategies=[name])
    assert run.names == {name}
    assert run.share < 0.5


@pytest.mark.parametrize("kind", [Autocast, Half])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits(kind, dtype):
    run = compare(tower(), classes(), strategies=[kind(dtype, initial_scale=1024)], fidelity="standard")
    assert run.result.plan.fidelity == "standard"
    assert run.share < 0.7
    assert {p.dtype for p in run.trainer.model.parameters()} == {torch.float32}


def test_half_saves_on_weights_and_keeps_chosen_modules_in_fp32():
    seen = {}

    class Look(Callback):
        def on_step_end(self, trainer):
            seen.update({name: p.element_size() for name, p in trainer.model.named_parameters()})
            seen["output"] = trainer.model(torch.ones(1, 128))[0].dtype

    model = flat()[:-1]
    run = compare(
        model, values(), optimizer=adamw, strategies=[Half(keep=["10"])], fidelity="standard", callbacks=[Look()]
    )
    assert (seen["0.weight"], seen["10.weight"], seen["output"]) == (2, 4, torch.float32)
    assert run.share < 0.95


def test_chunked_loss():
    assert compare(Language(), tokens(), strategies=["chunked_loss"]).share < 0.4


@pytest.mark.parametrize("clip_norm", [None, 0.01])
def test_step_in_backward(clip_norm):
    assert compare(flat(), values(), optimizer=adamw, clip_norm=clip_norm, strategies=["step_in_backward"]).share < 0.85


def test_offload_optimizer_has_nothing_to_move_on_the_cpu():
    run = compare(flat(), values(), optimizer=adamw, strategies=["offload_optimizer"])
    assert_same_bits(run.trainer.model, run.reference)


def test_each_rung_of_the_ladder_takes_less_and_learns():
    model, batches = flat(depth=3), values(8, count=1) * 40
    peaks = []
    for strategies in ([], ["factored_optimizer"], ["stateless_optimizer"]):
        result = Trainer(copy.deepcopy(model), lr=1e-3, strategies=strategies).fit(batches)
        assert result.losses[-1] < 0.6 * result.losses[0]
        peaks.append(result.peak_bytes)
    assert 0.7 * peaks[0] > peaks[1] > peaks[2]


@pytest.mark.parametrize("name", ["factored_optimizer", "stateless_optimizer"])
def test_the_ladder_follows_its_formula(name):
    model, batches = (
        nn.Conv2d(6, 5, 1, bias=False),
        [(torch.randn(4, 6, 2, 2), torch.randn(4, 5, 2, 2)) for _ in range(3)],
    )
    reference, rows, columns = copy.deepcopy(model), 0, 0
    for step, batch in enumerate(batches, 1):
        grad = torch.autograd.grad(default_loss(reference, batch), reference.weight)[0].flatten(1)
        new = step**-0.8 if name == "factored_optimizer" else 1
        rows = (1 - new) * rows + new * grad.square().sum(1, keepdim=True)
        columns = (1 - new) * columns + new * grad.square().sum(0, keepdim=True)
        update = grad / (rows * columns / columns.sum()).sqrt()
        update /= max(1, update.square().mean().sqrt())
        reference.weight.data = reference.weight.data * (1 - 0.01 * 0.01) - 0.01 * update.view(5, 6, 1, 1)
    Trainer(model, lr=0.01, strategies=[name]).fit(batches)
    torch.testing.assert_close(model.weight, reference.weight)


def test_a_replacement_gets_a_rate_that_suits_it_and_follows_the_schedule():
    model = flat(depth=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=5.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step < 30))
    options = {"optimizer": optimizer, "scheduler": scheduler, "fidelity": "any", "strategies": ["factored_optimizer"]}
    losses = Trainer(model, **options).fit(values(8, count=1) * 33).losses
    assert losses[30] == losses[32] < 0.7 * losses[0]


def sound_combinations():
    for precision, passes in itertools.product([None, "autocast", "half"], [None, "microbatch", "step_in_backward"]):
        for more in (["checkpointing"], ["chunked_loss"], ["checkpointing", "chunked_loss", "offload_optimizer"]):
            yield [name for name in (precision, passes, *more) if name]


@pytest.mark.parametrize("names", list(sound_combinations()), ids="+".join)
def test_combinations(names):
    run = compare(Language(depth=3), tokens(8, 12), strategies=names, clip_norm=0.5, fidelity="standard")
    assert run.names == set(names)


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float16)])
def test_the_default_format_is_the_gpus_native_one(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or native)
    assert native_dtype(torch.device("cuda")) is expected


def test_microbatches_of_a_stated_size():
    sizes = Outside()

    def loss(model, batch):
        sizes.append(len(batch[0]))
        return default_loss(model, batch)

    compare(tower(2), classes(10), loss=loss, strategies=[Microbatch(rows=4)])
    assert sizes.take()[-3:] == [4, 3, 3]


def test_a_patched_model_can_be_copied_and_pickled_in_a_hook():
    class Copy(Callback):
        def on_step_end(self, trainer):
            batch = tokens(2, 4, count=1)[0]
            own = trainer.model(**batch)["loss"]
            for twin in (copy.deepcopy(trainer.model), pickle.loads(pickle.dumps(trainer.model))):
                assert twin.state_dict().keys() == trainer.model.state_dict().keys()
                assert twin(**batch)["loss"].item() == pytest.approx(own.item(), rel=1e-3)

    trainer = Trainer(Language(), strategies=["half", "checkpointing", "chunked_loss"], callbacks=[Copy()])
    assert len(trainer.fit(tokens()).losses) == 3


class SaveInHalf(Strategy):
    name = "save_in_half"
    fidelity = "standard"

    def estimate(self, cost):
        cost.activation_factor *= 0.6
        cost.time_factor *= 1.1

    @contextmanager
    def apply(self, setup):
        def pack(tensor):
            return tensor.half() if tensor.requires_grad and tensor.is_contiguous() else tensor.detach()

        def unpack(tensor):
            return tensor.float() if tensor.dtype is torch.float16 else tensor

        setup.forward_contexts.append(lambda: torch.autograd.graph.saved_tensors_hooks(pack, unpack))
        yield


class Unstated(Strategy):
    fidelity = "standard"
    apply = SaveInHalf.apply


@pytest.mark.parametrize("kind", [SaveInHalf, Unstated])
def test_a_strategy_of_the_users_own_takes_part_in_the_search(kind):
    options = {"fidelity": "standard", "exclude": [*ALL_SAVERS, "autocast", "half"]}
    register(kind)
    try:
        assert compare(tower(), classes(), **options).names == set()
        assert compare(tower(), classes(), share=0.72, **options).names == {kind.name}
    finally:
        del registered[kind.name]
    assert compare(tower(), classes(), share=0.25, fidelity="standard", strategies=[kind()]).names > {kind.name}
