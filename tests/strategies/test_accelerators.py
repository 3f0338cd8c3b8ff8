"""compile, cuda_graph and channels_last: the same training, or training without them."""

import copy
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from internals import (
    COMPILE_EXPECTED_GAIN,
    COMPILE_SETUP_SECONDS,
    CUDA_GRAPH_COULD_HELP,
    GRAPH_RUNNER_CAPTURE,
    HAS_COMPILER,
    INDUCTOR,
    PLAN_COST_SECONDS,
    TIME_TRIAL,
    WARM_UP,
    StaticInputs,
    _compilations,
    _torch,
)
from stand_ins import quick_compiler_fixture  # noqa: F401
from strategies.test_keeping_attention import job
from support import (
    TOLERANCE,
    Language,
    Residual,
    adamw,
    classes,
    compare,
    compare_on,
    drift,
    in_force,
    plain_loop,
    sgd,
    tokens,
    tower,
)
from torch import nn

from lean_trainer import Trainer
from lean_trainer.callbacks import Callback
from lean_trainer.strategies import Microbatch

EXACT = TOLERANCE["exact"]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.k = 1

    def forward(self, x):
        return self.k * self.weight * x


def weight_after(batches, hook=None, strategies=("cuda_graph",), **options):
    class Hooked(Trainer):
        def on_step_end(self):
            hook and hook(self)

    options.setdefault("optimizer", lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    model = nn.Sequential(Scaled())
    trainer = Hooked(
        model, loss=lambda output, _: output.mean(), strategies=strategies, exclude=["autocast", "half"], **options
    )
    result = trainer.fit(batches)
    assert hook or "cuda_graph" in in_force(result)
    return model[0].weight.item()


ONES = [(torch.ones(4), torch.ones(4))]


def test_a_python_factor_is_not_frozen_into_a_graph(gpu):
    def grow(trainer):
        trainer.model[0].k += 1

    assert weight_after(ONES * 3, grow) == pytest.approx(0.4)


def test_a_python_factor_that_changes_long_after_the_capture_is_noticed(gpu):
    def grow(trainer):
        trainer.model[0].k = 1 + 2 * (trainer.state.step >= 5)

    assert weight_after(ONES * 7, grow) == pytest.approx(1 - 0.5 - 0.6, abs=1e-6)


def test_the_learning_rate_is_not_frozen_into_a_graph(gpu):
    def scheduler(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)

    assert weight_after(ONES * 3, scheduler=scheduler) == pytest.approx(0.889)


def test_replayed_microbatches_add_up(gpu):
    assert weight_after(ONES * 2, strategies=["cuda_graph", Microbatch(1)]) == pytest.approx(0.8)


@pytest.mark.parametrize(
    "strategies",
    [
        ["cuda_graph"],
        ["cuda_graph", "checkpointing", "step_in_backward"],
        ["compile", "checkpointing", "chunked_loss"],
        ["compile", "cuda_graph", "microbatch"],
        ["compile", "offload_activations", "checkpointing"],
    ],
    ids="+".join,
)
def test_the_same_training(gpu, quick_compiler, strategies):
    result = compare_on(gpu, Language(width=64, depth=3), tokens(count=4), strategies, tolerance=EXACT)
    assert in_force(result) == set(strategies)


@pytest.mark.parametrize(
    "strategies", [["cuda_graph"], ["compile", "checkpointing"], ["cuda_graph", "checkpointing"]], ids="+".join
)
def test_running_statistics_count_once(gpu, quick_compiler, strategies):
    model = tower(3, block=lambda width: Residual(width, nn.BatchNorm1d(4 * width)))
    assert in_force(compare_on(gpu, model, classes(count=4), strategies, optimizer=sgd, tolerance=EXACT)) == set(
        strategies
    )


@pytest.mark.parametrize("strategies", [["compile"], ["cuda_graph"]], ids="+".join)
def test_recomputed_dropout_has_the_mask_of_the_forward_pass_and_a_new_one_each_step(gpu, quick_compiler, strategies):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(256))

        def forward(self, x):
            x = (x * self.weight) @ torch.eye(256, device=x.device)
            return F.dropout(x.square().add(1).log().exp().sub(1).abs().add(1e-12).sqrt(), 0.5)

    class Checks(Trainer):
        def compute_loss(self, batch):
            self.output = self.model(batch[0])
            return self.output.sum()

        def on_before_optimizer_step(self):
            torch.testing.assert_close(self.model[0].weight.grad, self.output.detach().sum(0), rtol=1e-3, atol=1e-3)

    model = nn.Sequential(Masked(), Masked(), Masked())
    trainer = Checks(model, lr=0, strategies=[*strategies, "checkpointing"], exclude=["autocast", "half"])
    result = trainer.fit([(torch.rand(8, 256) + 1,)] * 5)
    assert in_force(result) == {*strategies, "checkpointing"}
    assert len(set(result.losses)) == 5


def test_layers_that_are_dropped_at_random_and_batches_of_other_shapes(gpu):
    class Drops(nn.Sequential):
        def forward(self, x):
            for index, layer in enumerate(self):
                x = layer(x) if index in (0, len(self) - 1) or random.random() < 0.7 else x
            return x

    compare_on(gpu, Drops(*tower(4)), classes(count=8), ["cuda_graph"], tolerance=EXACT)
    batches = [*classes(64, count=4), *classes(48, count=1), *classes(64, count=3)]
    compare_on(gpu, tower(3), batches, ["cuda_graph"], tolerance=EXACT)


def test_lengths_that_vary_within_the_first_step_are_compiled_once(gpu, quick_compiler):
    batches = [(torch.randn(4, length, 8), torch.randn(4, length, 4)) for length in (24, 40, 56, 32, 48, 72, 88, 64)]
    before = len(_compilations)
    model = tower(3)
    start, reference = copy.deepcopy(model), copy.deepcopy(model)
    trainer = Trainer(model, optimizer=sgd, accumulate=4, strategies=["compile"], exclude=["autocast", "half"])
    assert "compile" in in_force(trainer.fit(batches))
    assert len(_compilations) == before + 1
    joined = [tuple(torch.cat(parts, dim=1) for parts in zip(*batches[at : at + 4], strict=True)) for at in (0, 4)]
    plain_loop(reference, joined)
    assert drift(model, reference, start) < EXACT


class Reads(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum().item() > 1e9 else x


class Solves(nn.Module):
    """Its check of the result waits for the device, which no trace shows."""

    def forward(self, x):
        return torch.linalg.solve(torch.eye(x.shape[-1], device=x.device) * 2, x.T).T


@pytest.mark.parametrize(("strategy", "middle"), [("compile", Reads), ("cuda_graph", Reads), ("cuda_graph", Solves)])
@pytest.mark.filterwarnings("ignore:Training goes on without")
def test_a_block_that_reads_on_the_host_trains_and_later_draws_still_work(gpu, quick_compiler, strategy, middle):
    model = tower(3, block=lambda width: Residual(width, middle()))
    result = compare_on(gpu, model, classes(), [strategy], tolerance=EXACT)
    assert not in_force(result) or middle is Solves
    assert torch.rand(4, device=gpu).isfinite().all()


def test_a_hook_that_is_added_later_reaches_compiled_code(gpu, quick_compiler):
    class Silences(Callback):
        def on_step_end(self, trainer):
            if trainer.state.step == 2:
                trainer.model[1].up.register_forward_hook(lambda module, args, output: output * 0)
                self.before = trainer.model[1].up.weight.detach().clone()

    model, silences = tower(3), Silences()
    Trainer(
        model, optimizer="sgd", lr=0.1, strategies=["compile"], exclude=["autocast", "half"], callbacks=[silences]
    ).fit(classes(count=4))
    assert torch.equal(model[1].up.weight, silences.before)


def test_without_a_compiler_training_goes_on(monkeypatch):
    monkeypatch.setattr(HAS_COMPILER, lambda device: False)
    found = compare(tower(2), classes(), strategies=["compile", "cuda_graph"], fidelity="standard", tolerance=EXACT)
    assert "no effect: no compiler is installed" in str(found.result.plan)


def test_a_compiler_that_fails_leaves_training_to_go_on(monkeypatch):
    def fail(graph, inputs, options):
        raise OSError("cc1plus is missing")

    monkeypatch.setattr(INDUCTOR, fail)
    with pytest.warns(UserWarning, match="goes on without compile"):
        found = compare(tower(2), classes(), strategies=["compile"], fidelity="standard", tolerance=EXACT)
    assert not in_force(found.result)


@pytest.mark.slow
def test_compiled_code_on_the_cpu_inside_a_budget():
    found = compare(
        tower(4),
        classes(),
        share=0.5,
        strategies=["compile"],
        fidelity="standard",
        exclude=["microbatch"],
        tolerance=EXACT,
    )
    assert "compile" in in_force(found.result)


class Flattens(nn.Module):
    def __init__(self, late):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3))
        self.head = nn.Linear(8 * 4 * 4, 4)
        self.late, self.calls = late, 0

    def forward(self, x):
        x, self.calls = self.body(x), self.calls + 1
        return self.head(x.view(len(x), -1) if self.calls > self.late else x.flatten(1))


@pytest.mark.parametrize("late", [0, 2])
def test_a_view_after_a_convolution_trains_with_the_channels_last(gpu, late):
    batches = [(torch.randn(8, 3, 8, 8), torch.randint(4, (8,))) for _ in range(4)]
    result = compare_on(gpu, Flattens(late), batches, ["channels_last"], optimizer=sgd, tolerance=EXACT)
    assert in_force(result) == {"channels_last"}


def test_a_short_run_compiles_nothing_and_a_long_one_keeps_only_what_measures_faster(gpu, quick_compiler, monkeypatch):
    def timing(speed_up):
        def seconds(job, candidate, batch):
            return speed_up if "fused" in candidate.profiled.mode else 1.0

        monkeypatch.setattr(TIME_TRIAL, seconds)
        return Trainer(copy.deepcopy(model), optimizer=adamw, exclude=["cuda_graph", "half", "autocast"])

    monkeypatch.setattr(COMPILE_EXPECTED_GAIN, 0.3)
    model, batch = tower(3), classes()[0]
    assert "passed over compile: the run is too short" in str(timing(0.5).plan(batch, steps=10))
    assert "passed over compile: it measured" in str(timing(1.1).plan(batch, steps=10_000))
    assert "+ compile" in str(timing(0.5).plan(batch, steps=10_000))


def test_compiled_code_that_loses_alone_is_tried_again_in_a_graph(gpu, quick_compiler, monkeypatch):
    times = {"": 1.0, "fused": 1.1, "replayed": 0.9, "fused replayed": 0.5}
    monkeypatch.setattr(TIME_TRIAL, lambda job, found, batch: times[found.profiled.mode])
    monkeypatch.setattr(PLAN_COST_SECONDS, lambda cost, **_: times[cost.profiled.mode])
    monkeypatch.setattr(COMPILE_EXPECTED_GAIN, 0.3)
    monkeypatch.setattr(CUDA_GRAPH_COULD_HELP, lambda self, cost: True)
    plan = Trainer(tower(3), optimizer=adamw, exclude=["half", "autocast"]).plan(classes()[0], steps=10_000)
    assert {strategy.name for strategy in plan.strategies} == {"compile", "cuda_graph"}
    assert "passed over compile" not in str(plan)


@pytest.mark.parametrize("named", [[], ["compile"]])
@pytest.mark.parametrize(
    ("steps", "failure", "ends_in_microbatches"),
    [
        (1_000, None, True),
        (10**6, None, False),
        (10**6, OSError, True),
        (10**6, torch.OutOfMemoryError, True),
        (10**6, "when timed", True),
    ],
)
@pytest.mark.filterwarnings("error:Training goes on without")
def test_a_long_run_compiles_again_when_compiled_microbatches_turn_out_slow(
    pretend_gpu, monkeypatch, named, steps, failure, ends_in_microbatches
):
    pieces, compiled = [0.1], set()

    def seconds(cost, **_):
        return 1.0 if not cost.profiled.mode else pieces[0] if cost.microbatch_rows else 0.5

    def time_trial(job, candidate, batch):
        if candidate.profiled.mode:
            pieces[0] = 0.8
            if failure == "when timed" and not candidate.cost.microbatch_rows:
                raise RuntimeError("the code for the whole batch runs only once")
        return seconds(candidate.cost)

    def compiles_for_a_minute(job, step, batches):
        job.runtime.timings.compiling += 60
        compiled.add(step.setup.microbatch_rows)
        if isinstance(failure, type) and step.setup.microbatch_rows is None:
            raise failure("no code for the whole batch")

    monkeypatch.setattr(INDUCTOR, lambda graph, inputs, options: _torch.unfused(graph, inputs))
    monkeypatch.setattr(HAS_COMPILER, lambda device: True)
    monkeypatch.setattr(TIME_TRIAL, time_trial)
    monkeypatch.setattr(WARM_UP, compiles_for_a_minute)
    monkeypatch.setattr(COMPILE_SETUP_SECONDS, lambda self, profiled: 60)
    monkeypatch.setattr(PLAN_COST_SECONDS, seconds)
    trainer = Trainer(tower(8, 64), "8MB", strategies=named, exclude=["half", "autocast", "cuda_graph"])
    plan = trainer.plan(classes(1024)[0], steps=steps)
    assert "fuses the kernels" in str(plan)
    assert ("microbatch" in {strategy.name for strategy in plan.strategies}) == ends_in_microbatches
    assert len(compiled) == (1 if steps == 1_000 else 2)


def test_a_named_graph_that_does_not_fit_is_dropped(pretend_gpu, monkeypatch):
    def no_room(inputs, body, device, pool):
        raise torch.OutOfMemoryError("no room for a pool")

    monkeypatch.setattr(GRAPH_RUNNER_CAPTURE, no_room)
    with pytest.warns(UserWarning, match="goes on without cuda_graph: no plan with it fits"):
        result = compare_on("cpu", tower(3), classes(), ["cuda_graph"], optimizer=sgd, tolerance=EXACT)
    assert not in_force(result)


def test_a_replayed_weights_gradient_keeps_no_activation_alive(gpu):
    class Measures(Trainer):
        def on_before_optimizer_step(self):
            sizes.append(max(parameter.grad.untyped_storage().nbytes() for parameter in self.model.parameters()))

    sizes, batches = [], classes(rows=4096, count=4)
    result = Measures(tower(3), strategies=["cuda_graph"], exclude=["half", "autocast"]).fit(batches)
    assert "cuda_graph" in in_force(result)
    assert max(sizes) < 4096 * 16 * 4


ODD_OUTPUTS = {
    "its input": lambda x, y: x,
    "a slice": lambda x, y: y[:, 3::2],
    "a transpose": lambda x, y: y.t(),
    "an expansion": lambda x, y: y[:, :1].expand(-1, 5),
    "nothing": lambda x, y: y[:, :0],
}


@pytest.mark.parametrize("odd", ODD_OUTPUTS.values(), ids=ODD_OUTPUTS)
def test_outputs_of_any_layout_outlive_the_later_graphs(gpu, odd):
    class Block(Residual):
        def forward(self, x):
            y = super().forward(x)
            return y, odd(x, y)

    class Keeps(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = nn.Linear(8, 16), nn.Linear(16, 4)
            self.blocks = nn.ModuleList(Block(16) for _ in range(3))

        def forward(self, x):
            x, kept = self.stem(x), []
            for block in self.blocks:
                x, extra = block(x)
                kept.append(extra)
            return self.head(x) * (1 + sum(t.sin().sum() for t in kept) / 1000)

    result = compare_on(gpu, Keeps(), classes(count=5), ["cuda_graph"], optimizer=sgd, tolerance=EXACT)
    assert in_force(result) == {"cuda_graph"}


def test_a_block_whose_input_has_a_gradient_of_zero_is_replayed(gpu):
    class Signs(Residual):
        def forward(self, x):
            return super().forward(x.sgn())

    result = compare_on(gpu, tower(3, block=Signs), classes(count=4), ["cuda_graph"], optimizer=sgd, tolerance=EXACT)
    assert in_force(result) == {"cuda_graph"}


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def test_deterministic_algorithms_train_the_same_in_a_graph(gpu, deterministic):
    result = compare_on(gpu, tower(3), classes(count=5), ["cuda_graph"], optimizer=sgd, tolerance=EXACT)
    assert in_force(result) == {"cuda_graph"}


def test_static_inputs_launch_no_kernel_that_a_replay_would_run_over_them(deterministic):
    inputs = StaticInputs([torch.ones(4, 3).t(), torch.ones(5, dtype=torch.long)])
    with torch.profiler.profile(record_shapes=True) as profile:
        inputs.allocate(torch.device("cpu"))
    assert not [event for event in profile.events() if event.name == "aten::fill_" and event.input_shapes[0] != [0]]
    assert [(t.dtype, t.stride()) for t in inputs.take()] == [(torch.float32, (1, 3)), (torch.long, (1,))]


def test_an_allocator_that_is_not_torchs_own_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    with pytest.raises(RuntimeError, match=r"cudaMallocAsync.*PYTORCH_CUDA_ALLOC_CONF"), _torch.expandable_segments():
        pass


def test_a_gradient_without_memory_can_be_unowned():
    x = torch.ones(3, requires_grad=True)
    (zero,) = torch.autograd.grad(x.sgn().sum(), x)
    assert torch.equal(torch.ones(3).copy_(_torch.unowned(zero)), torch.zeros(3))


@pytest.mark.parametrize("view", [lambda t: t[1:, ::2], torch.conj, lambda t: t.conj().imag, lambda t: t[:0]])
def test_an_unowned_tensor_shows_the_same_values_and_keeps_no_memory(view):
    tensor = view(torch.randn(3, 4, dtype=torch.complex64))
    alias, memory = _torch.unowned(tensor), weakref.ref(tensor.untyped_storage())
    tensor.mul_(2)
    assert torch.equal(alias, tensor)
    del tensor
    assert memory() is None


@pytest.mark.parametrize("strategy", ["compile", "cuda_graph"])
def test_a_layer_that_is_unfrozen_inside_compiled_code_trains(gpu, quick_compiler, strategy):
    class Unfreezes(Callback):
        def on_step_end(self, trainer):
            model[0].requires_grad_(trainer.state.step >= 3)

    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 4))
    before = model[0].requires_grad_(False).weight.detach().clone()
    trainer = Trainer(model, strategies=[strategy], exclude=["half", "autocast"], callbacks=[Unfreezes()])
    assert strategy in in_force(trainer.fit(classes(count=6)))
    assert not torch.equal(model[0].weight.cpu(), before)


class Branched(nn.Module):
    """Its blocks and a last one beside the head give extra terms, which count only when the batch says so."""

    class Block(Residual):
        def forward(self, x):
            return super().forward(x), x.tanh().square().mean(1)

    def __init__(self, term):
        super().__init__()
        self.stem, self.head, self.term = nn.Linear(8, 16), nn.Linear(16, 4), term
        self.blocks = nn.ModuleList(self.Block(16) for _ in range(4))

    def loss(self, batch):
        x, extras = self.stem(batch[0]), []
        for block in self.blocks[:-1]:
            x, extra = block(x)
            extras.append(extra)
        extras.append(self.blocks[-1](x)[0].square())
        loss = F.cross_entropy(self.head(x), batch[1])
        return loss + extras[self.term].mean() if batch[2] else loss


@pytest.mark.parametrize(("term", "others"), [(-1, []), (1, []), (1, ["step_in_backward"])])
def test_a_term_that_joins_the_loss_after_the_capture(gpu, term, others):
    batches = [(*batch, torch.tensor(step % 4 == 3)) for step, batch in enumerate(classes(count=9))]
    strategies = ["cuda_graph", *others]
    result = compare_on(gpu, Branched(term), batches, strategies, loss=Branched.loss, optimizer=sgd, tolerance=EXACT)
    assert ("cuda_graph" in in_force(result)) == (term == -1)


@pytest.mark.parametrize(
    "flatten",
    [lambda x: x.view(len(x), -1), lambda x: x.flatten(1), lambda x: x.as_strided((len(x), 288), (288, 1))],
    ids=["view", "flatten", "strides"],
)
def test_a_write_through_another_shape_is_not_lost_to_the_channels_last(gpu, flatten):
    class Erases(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            flatten(x)[:, ::2] = 0
            return self[1](x).flatten(1)

    model = Erases(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 6))
    batches = [(torch.randn(8, 3, 8, 8), torch.randint(4, (8,))) for _ in range(3)]
    with pytest.warns(UserWarning, match="goes on without channels_last"):
        compare_on(gpu, model, batches, ["channels_last"], optimizer=sgd, tolerance=EXACT)


def test_a_compiled_block_keeps_its_attention(gpu, quick_compiler):
    model, batches = job()
    for block in model:
        block.mlp.middle.p = 0.0
    result = compare_on(gpu, model, batches, ["compile", "checkpointing"], optimizer=sgd, tolerance=10 * EXACT)
    assert "but not the attention" in str(result.plan) and "from outside" not in str(result.plan)
    assert "compile" in in_force(result)
