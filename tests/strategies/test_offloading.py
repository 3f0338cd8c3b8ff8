"""Activations, weights and state on the host. Each test runs on a pretended GPU, and on a real one if there is one."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from internals import (
    HOST_MEMORY,
    LARGEST_CHUNK,
    LOCKED_BYTES,
    HostSource,
    Shards,
    Weights,
    WeightStream,
    World,
    _Arena,
    _pool,
    host,
)
from support import (
    TOLERANCE,
    Language,
    Residual,
    adamw,
    classes,
    compare_on,
    default_loss,
    drift,
    flat,
    in_force,
    reference_on,
    sgd,
    tokens,
    tower,
    values,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from lean_trainer import BudgetError, Trainer
from lean_trainer.callbacks import Callback


def language():
    model = Language(vocabulary=1024, width=64)
    for block in model.blocks:
        block.middle = nn.Dropout(0.2)
    return model, tokens(8, 40, 1024)


@pytest.mark.parametrize(
    "strategies",
    [
        ["offload_activations"],
        ["offload_activations", "checkpointing", "chunked_loss"],
        ["offload_weights"],
        ["offload_weights", "step_in_backward"],
        ["offload_weights", "offload_activations", "offload_optimizer", "checkpointing", "chunked_loss"],
        ["offload_weights", "offload_activations", "checkpointing", "chunked_loss", "step_in_backward"],
        ["offload_optimizer", "step_in_backward"],
    ],
    ids="+".join,
)
@pytest.mark.parametrize(("optimizer", "clip_norm"), [(adamw, None), (sgd, 0.05)])
def test_offloading_is_exact(gpu, strategies, optimizer, clip_norm):
    result = compare_on(gpu, *language(), strategies, optimizer=optimizer, clip_norm=clip_norm, fidelity="exact")
    assert in_force(result) == set(strategies)


@pytest.mark.parametrize("others", [["half", "step_in_backward"], ["half", "microbatch"], ["autocast"], ["state_8bit"]])
def test_weights_on_the_host_in_other_formats(gpu, others):
    result = compare_on(gpu, flat(256), values(32, 256), ["offload_weights", *others], clip_norm=0.05)
    assert "offload_weights" in in_force(result)


def test_gradients_of_weights_on_the_host_accumulate_and_a_hook_sees_and_changes_them(gpu):
    class Halves(Callback):
        def on_before_optimizer_step(self, trainer):
            for parameter in trainer.model.parameters():
                assert parameter.grad.device == parameter.device
                parameter.grad.mul_(0.5)

    start, batches = flat(256), values(8, 256, count=4)
    joined = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in (batches[:2], batches[2:])]
    reference = reference_on(gpu, start, joined, lambda m, b: F.mse_loss(m(b[0]), b[1]) / 2)
    model = copy.deepcopy(start)
    Trainer(
        model, optimizer=sgd, accumulate=2, fidelity="exact", strategies=["offload_weights"], callbacks=[Halves()]
    ).fit(batches)
    assert drift(model, reference, start) < TOLERANCE["exact"]


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.flatten(0, -2).T @ grad.flatten(0, -2)


class Unruly(nn.Module):
    """Uses weights outside their modules, in a custom function, twice, and writes to one."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, 128)
        self.renormed = nn.Embedding(256, 128, max_norm=1.0)
        self.attention = nn.MultiheadAttention(128, 2, batch_first=True)
        self.raw = nn.Parameter(torch.randn(128, 128) / 12)
        self.frozen = nn.Linear(128, 128).requires_grad_(False)
        self.block = Residual(128)

    def forward(self, ids):
        x = self.table(ids) + self.renormed(ids).to(self.raw.device, self.raw.dtype)
        x = self.block(self.block(self.frozen(Scaled.apply(self.attention(x, x, x)[0], self.raw))))
        return x @ self.table.weight.T / 20


@pytest.mark.parametrize("others", [[], ["checkpointing", "step_in_backward"]])
def test_weights_are_fetched_wherever_they_are_used(gpu, others):
    batches = [(torch.randint(256, (4, 6)), torch.randint(256, (4, 6))) for _ in range(3)]
    assert "offload_weights" in in_force(compare_on(gpu, Unruly(), batches, ["offload_weights", *others]))


class Reuses(nn.Module):
    """Its largest weight is used twice on the way to the loss, and once beside it."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2048, 128)
        self.body = nn.Sequential(*(nn.Linear(128, 128) for _ in range(6)))

    def forward(self, ids):
        aside = self.table.weight.square().mean()
        return self.body(self.table(ids)) @ self.table.weight.T + aside.detach()


@pytest.mark.parametrize("others", [[], ["step_in_backward"], ["checkpointing", "microbatch"]], ids="+".join)
def test_a_tied_weight_on_the_host_gets_the_gradient_of_each_use(gpu, others):
    batches = [(torch.randint(2048, (8,)), torch.randint(2048, (8,))) for _ in range(3)]
    result = compare_on(gpu, Reuses(), batches, ["offload_weights", *others], optimizer=sgd)
    assert "offload_weights" in in_force(result)


class Remembers(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight.T, None


class ReadsLater(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.first, self.block, self.call = nn.Linear(256, 256), Residual(256), call

    def forward(self, x):
        return self.call(self, self.first(x))


LATER_READS = {
    "checkpoint": lambda model, x: checkpoint(model.block, x, use_reentrant=False),
    "reentrant": lambda model, x: checkpoint(model.block, x, use_reentrant=True),
    "function": lambda model, x: Remembers.apply(model.block(x), model.first.weight),
    "parent": lambda model, x: checkpoint(
        lambda t: (t @ model.first.weight).tanh(), model.block(x), use_reentrant=False
    ),
}


@pytest.mark.parametrize("kind", LATER_READS)
def test_a_backward_pass_that_runs_the_models_code_gets_real_weights(gpu, kind):
    result = compare_on(gpu, ReadsLater(LATER_READS[kind]), values(4, 256), ["offload_weights"], optimizer=sgd)
    assert "offload_weights" in in_force(result)


def test_a_pass_under_inference_mode_before_the_real_one(gpu):
    def loss(model, batch):
        with torch.inference_mode():
            target = model(batch[0])
        return (model(batch[0] * 0.9) - target.clone()).square().mean()

    compare_on(gpu, flat(256, 6), values(4, 256), ["offload_weights"], loss=loss, optimizer=sgd)


def test_a_hook_adds_the_gradient_of_its_own_pass(gpu):
    def extra(model):
        return model[2:](model[1](model[0](batches[0][0].to(gpu)))).square().mean()

    class Adds(Trainer):
        def on_before_optimizer_step(self):
            extra(self.model).backward()

    start, batches = flat(256, 3), values(4, 256)
    reference = reference_on(gpu, start, batches, lambda m, b: default_loss(m, b) + extra(m), optimizer=sgd)
    model = copy.deepcopy(start)
    Adds(model, optimizer=sgd, fidelity="exact", strategies=["offload_weights"]).fit(batches)
    assert drift(model, reference, start) < TOLERANCE["exact"]


def test_a_hook_reads_changes_copies_and_calls_a_model_that_lives_on_the_host(gpu):
    x = torch.randn(2, 256)

    class Looks(Callback):
        def on_step_end(self, trainer):
            with torch.no_grad():
                trainer.model[0].weight.zero_()
                twin = copy.deepcopy(trainer.model).to(gpu)
                torch.testing.assert_close(trainer.model(x.to(gpu)), twin(x.to(gpu)))

    model = flat(256)
    Trainer(model, fidelity="exact", strategies=["offload_weights"], callbacks=[Looks()]).fit(values(4, 256))
    assert not model[0].weight.any()
    assert not any(host.is_locked(parameter) for parameter in model.parameters())


def test_offloaded_activations_give_the_plain_gradient_on_every_repeat(gpu):
    width, rows = (1024, 4096) if gpu.type == "cuda" else (128, 256)
    result = compare_on(gpu, flat(width), values(rows, width, count=1) * 12, ["offload_activations"], optimizer=sgd)
    assert "offload_activations" in in_force(result)


def test_a_block_that_changes_its_offloaded_input_trains(gpu):
    def block(width):
        return nn.Sequential(nn.LeakyReLU(inplace=True), Residual(width))

    compare_on(gpu, tower(4, 64, block=block), classes(512), ["offload_activations", "checkpointing"])


def test_changing_a_offloaded_tensor_is_an_error_as_in_a_plain_loop(gpu):
    class Spoils(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            gate = super().forward(x).sigmoid()
            return gate.mul_(2) if self.calls > 1 else gate * 2  # Planning sees only the first.

    with pytest.raises(RuntimeError, match="inplace"):
        Trainer(Spoils(128, 128), fidelity="exact", strategies=["offload_activations"]).fit(values(256))


def test_five_offloaded_tensors_lock_about_their_sum(gpu, monkeypatch):
    # All at a 1,024th of the size.
    monkeypatch.setattr(LARGEST_CHUNK, 1 << 18)
    before, arena, size = host.locked_bytes(), _Arena(), int(1.2 * 2**20)
    for _ in range(2):
        arena.clear()
        assert [sum(map(len, arena.take(size))) for _ in range(5)] == [size] * 5
    assert 5 * size <= host.locked_bytes() - before <= 5.25 * size


def on_the_pretended_host(model):
    for parameter in model.parameters():
        parameter.data = host.pinned(parameter.data)
    return model


def test_the_planner_finds_that_a_model_larger_than_the_budget_must_live_on_the_host(pretend_gpu):
    start, batches = flat(256, 24), values(4, 256)
    reference, model = reference_on("cpu", start, batches, optimizer=adamw), on_the_pretended_host(copy.deepcopy(start))
    budget = sum(parameter.nbytes for parameter in start.parameters()) // 2
    result = Trainer(model, budget, optimizer=adamw, fidelity="exact").fit(batches)
    assert "offload_weights" in in_force(result)
    assert result.plan.predicted_bytes <= budget
    assert drift(model, reference, start) < TOLERANCE["exact"]


def test_weights_that_barely_fit_are_streamed_where_that_is_faster(pretend_gpu, pretend_rates):
    pretend_rates(link=1e12, one_way=1e12)

    def chosen(share):
        model = on_the_pretended_host(flat(512, 24))
        model[1:].requires_grad_(False)
        budget = int(sum(parameter.nbytes for parameter in model.parameters()) / share)
        trainer = Trainer(model, budget, fidelity="exact", exclude=["offload_activations", "microbatch"])
        return {strategy.name for strategy in trainer.plan(values(128, 512)[0]).strategies}

    assert "offload_weights" in chosen(0.81) - chosen(0.75)


def test_too_little_host_memory_is_refused_before_training(pretend_gpu, monkeypatch):
    start = flat(256, 24)
    model, size = copy.deepcopy(start), sum(parameter.nbytes for parameter in start.parameters())
    monkeypatch.setattr(HOST_MEMORY, lambda: (size // 4, 100 * size))
    monkeypatch.setattr(LOCKED_BYTES, lambda: 0)  # What earlier tests still hold would count as room.
    with pytest.raises(BudgetError, match=r"lacks host memory: the leanest plan needs .* is available"):
        Trainer(model, int(1.5 * size), fidelity="exact").fit(values(4, 256))
    torch.testing.assert_close(model.state_dict(), start.state_dict(), rtol=0, atol=0)


def test_the_smallest_budget_counts_on_room_for_the_model_that_the_refused_one_lacks(pretend_gpu, monkeypatch):
    size = sum(parameter.nbytes for parameter in flat(512, 8).parameters())
    monkeypatch.setattr(HOST_MEMORY, lambda: (3 * size, 3 * size))
    monkeypatch.setattr(LOCKED_BYTES, lambda: 0)

    def minimum(share):
        with pytest.raises(BudgetError) as refusal:
            Trainer(flat(512, 8), int(share * size), fidelity="standard", clip_norm=1, accumulate=2).plan(batch)
        return refusal.value.minimum_bytes

    batch = values(32, 512)[0]
    assert minimum(0.25) == pytest.approx(minimum(1.1), rel=0.1)


def test_an_evaluation_that_lacks_host_memory_says_so(pretend_gpu, monkeypatch):
    monkeypatch.setattr(HOST_MEMORY, lambda: (10**9, 10**11))
    with pytest.raises(BudgetError, match=r"host has no room .* Free some host memory"):
        Trainer(nn.Linear(2048, 2048), "8MB", fidelity="exact").evaluate(values(4, 2048))


def test_the_checks_of_recomputed_microbatches_are_not_taken_for_other_code(gpu, caplog):
    with caplog.at_level("DEBUG", "lean_trainer"):
        compare_on(gpu, tower(), classes(count=4), ["checkpointing", "microbatch"], optimizer=sgd)
    assert caplog.text.count("planning:") == 1


def test_blocks_are_cut_finer_where_their_inputs_can_wait_on_the_host(pretend_gpu):
    def minimum(exclude):
        model = nn.Sequential(*(nn.Sequential(*(Residual(64) for _ in range(4))) for _ in range(8)))
        with pytest.raises(BudgetError) as refusal:
            Trainer(model, "2kB", fidelity="exact", exclude=["microbatch", *exclude]).plan(values(2048, 64)[0])
        return refusal.value.minimum_bytes

    assert minimum([]) < 0.75 * minimum(["offload_activations"])


def test_the_estimated_minimum_works_for_weights_on_the_host(pretend_gpu):
    batches = tokens(4, 16, 256, count=1)

    def fit(budget):
        return Trainer(on_the_pretended_host(Language(256, 128, 4)), budget, fidelity="exact").fit(batches)

    with pytest.raises(BudgetError) as refusal:
        fit("20kB")
    assert "offload_weights" in in_force(fit(refusal.value.minimum_bytes))


def test_the_estimated_minimum_works_where_one_gradient_is_a_large_share(pretend_gpu):
    def fit(budget):
        return Trainer(flat(256, 3), budget, optimizer=adamw, fidelity="exact").fit(values(4, 256, count=2))

    with pytest.raises(BudgetError) as refusal:
        fit("20kB")
    assert "step_in_backward" in in_force(fit(refusal.value.minimum_bytes))


def test_the_minimum_is_close_where_not_even_a_profile_fits(pretend_gpu):
    batch = values(64, 256)[0]
    with pytest.raises(BudgetError) as refusal:
        Trainer(flat(256, 6), "1.6MB").plan(batch)
    assert refusal.value.minimum_bytes < 2.5e6
    assert Trainer(flat(256, 6), refusal.value.minimum_bytes, quiet=True).fit([batch]).losses


def test_a_weight_that_is_used_twice_in_a_row_is_sent_ahead_both_times(pretend_gpu, monkeypatch):
    model, device, misses = nn.ParameterList(torch.ones(8, 8) for _ in range(2)), torch.device("cpu"), []
    weights = Weights([model], Shards(World(), device, set()))
    weights.arrange(device, dict.fromkeys(model, torch.float32), offloaded=set(model))
    stream = WeightStream(weights, dict.fromkeys(model, ""), HostSource("offload_weights", device), device, 10**6)
    find = stream._skip_to
    monkeypatch.setattr(stream, "_skip_to", lambda parameter: (misses.append(parameter), find(parameter)))
    for _ in range(2):
        misses.clear()
        with stream.forward_pass():
            for index in (0, 1, 1):
                stream.fetch(model[index])
    assert len(misses) == 1  # Nothing can be sent before a pass's first use.


def test_the_inputs_of_recomputed_blocks_leave_the_device(pretend_gpu):
    model, batches = tower(24, width=16), classes(2048, count=1)
    kept, offloaded = (
        compare_on("cpu", model, batches, ["checkpointing", *more]).peak_bytes for more in ([], ["offload_activations"])
    )
    assert offloaded < 0.85 * kept


def test_a_plan_that_has_ended_holds_no_locked_activations(pretend_gpu):
    gc.collect()
    gc.disable()
    try:
        before = len(_pool.lent)
        compare_on("cpu", Language(width=64), tokens(2, 300), ["offload_activations", "chunked_loss"], fidelity="exact")
        assert len(_pool.lent) == before
    finally:
        gc.enable()


def test_the_hosts_last_memory_is_not_locked(pretend_gpu, monkeypatch):
    monkeypatch.setattr(HOST_MEMORY, lambda: (10**9, 10**11))
    with pytest.raises(torch.OutOfMemoryError, match="host has no room"):
        host.pinned_like(torch.empty(1 << 23, device="meta"))


def test_weights_under_a_transform_of_torch_func_stay_on_the_gpu(gpu):
    def mapped(model, batch):
        return F.cross_entropy(model[2:](torch.vmap(model[:2])(batch[0])), batch[1])

    def penalized(model, batch):
        return mapped(model, batch) + torch.func.grad(lambda x: x.sin().sum())(batch[0]).mean()

    result = compare_on(gpu, tower(3, 128), classes(8), ["offload_weights"], loss=mapped)
    (offloading,) = result.plan.strategies
    assert "1.up.weight" in offloading.resident_names and "2.up.weight" in offloading.streamed_names
    with pytest.raises(ValueError, match=r"offload_weights.*does not allow hooks"):
        compare_on(gpu, tower(3, 128), classes(8), ["offload_weights"], loss=penalized)
