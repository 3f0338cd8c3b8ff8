"""What only a GPU can show: the cap, the driver's figure, streaming, and CUDA's own autocast."""

import copy
import os
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from internals import DRIVER_BYTES, driver_bytes
from support import (
    TOLERANCE,
    Language,
    Residual,
    adamw,
    assert_untouched,
    classes,
    default_loss,
    drift,
    flat,
    plain_loop,
    seed,
    sgd,
    tokens,
    tower,
    values,
    with_loss,
)
from torch import nn

from lean_trainer import BudgetError, Trainer
from lean_trainer.callbacks import Callback
from lean_trainer.strategies import Autocast, Half

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
MB = 10**6


@pytest.fixture(autouse=True)
def _full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def on_gpu(batch):
    return {k: v.cuda() for k, v in batch.items()} if isinstance(batch, dict) else [t.cuda() for t in batch]


def reference_of(model, batches, loss=default_loss, **options):
    reference = copy.deepcopy(model).cuda()
    plain_loop(reference, batches, loss=lambda m, batch: loss(m, on_gpu(batch)), **options)
    return reference.cpu()


def idle_bytes():
    """What the process holds with the libraries loaded and no model on the GPU."""
    Trainer(tower()).fit(classes(count=1))
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return driver_bytes(GPU) or total - free


def fit_watched(trainer, batches, **options):
    readings, done = [0], threading.Event()

    def poll():
        while not done.wait(0.005):
            readings.append(driver_bytes(GPU) or 0)

    torch.cuda.empty_cache()
    watcher = threading.Thread(target=poll)
    watcher.start()
    try:
        seed(1)
        result = trainer.fit(batches, **options)
    finally:
        done.set()
        watcher.join()
    assert max(readings) <= trainer.budget
    assert result.peak_bytes <= trainer.budget
    return result


def names(result):
    return {strategy.name for strategy in result.plan.strategies}


def fused(parameters):
    return torch.optim.AdamW(parameters, lr=1e-3, eps=1e-4, fused=True)


@pytest.mark.parametrize(
    ("extra", "optimizer"),
    [
        ([], adamw),
        (["step_in_backward"], fused),
        (["microbatch", "half"], fused),
        (["half", "step_in_backward"], adamw),
    ],
)
def test_offloaded_state_gives_the_resident_result_in_less_memory(extra, optimizer):
    start, batches = flat(2304, 6), values(8, 2304, count=4)
    runs = []
    for strategies in (extra, [*extra, "offload_optimizer"]):
        model = copy.deepcopy(start)
        exclude = [] if "half" in extra else ["autocast", "half"]
        trainer = Trainer(model, optimizer=optimizer, strategies=strategies, exclude=exclude, clip_norm=0.05)
        runs.append((trainer.fit(batches).plan.predicted_bytes, model.cpu()))
        assert all(t.device.type == "cpu" for state in trainer.optimizer.state.values() for t in state.values())
    assert runs[1][0] < runs[0][0]
    assert drift(runs[1][1], runs[0][1], start) < 1e-5
    reference = reference_of(start, batches, optimizer=adamw, clip_norm=0.05)
    assert drift(runs[1][1], reference, start) < TOLERANCE["standard" if "half" in extra else "exact"]


def test_late_state_is_foreseen_and_adamw_still_trains():
    start, batches = flat(4096, 12), values(4, 4096)  # 805 MB of weights, so 3.2 GB under AdamW.
    reference, model = reference_of(start, batches, optimizer=adamw), copy.deepcopy(start)
    result = fit_watched(Trainer(model, idle_bytes() + 1900 * MB, optimizer=adamw, fidelity="exact"), batches)
    assert "offload_optimizer" in names(result)
    assert drift(model, reference, start) < TOLERANCE["exact"]
    assert_untouched(model)


def test_a_model_whose_fp32_weights_exceed_the_budget_trains_and_comes_back_on_the_host():
    batches = values(4, 1024)
    start = nn.Sequential(*(Residual(1024) for _ in range(48)))  # 1.61 GB in fp32.
    reference, model = reference_of(start, batches, optimizer=adamw), copy.deepcopy(start)
    result = fit_watched(Trainer(model, idle_bytes() + 1600 * MB, optimizer=adamw, fidelity="standard"), batches)
    assert "half" in names(result)
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("cpu", torch.float32)}
    assert drift(model, reference, start) < 2 * TOLERANCE["standard"]


def test_gradients_that_arrive_out_of_order_or_not_at_all_are_streamed_rightly():
    class Shuffled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(2048, 2048) for _ in range(12))

        def forward(self, x, order):
            for index in order.tolist():
                x = x + self.layers[index](x).tanh()
            return x

    start = Shuffled()
    batches = [(x, torch.randperm(12)[:9], y) for x, y in values(4, 2048, count=5)]
    reference, model = reference_of(start, batches, optimizer=adamw), copy.deepcopy(start)
    Trainer(model, optimizer=adamw, fidelity="exact", strategies=["step_in_backward", "offload_optimizer"]).fit(batches)
    assert drift(model, reference, start) < TOLERANCE["exact"]


@pytest.mark.parametrize("strategy", ["checkpointing", "chunked_loss", "step_in_backward"])
def test_exact_strategies_keep_cudas_random_draws(strategy):
    start, batches = Language(), tokens()
    for block in start.blocks:
        block.middle = nn.Dropout(0.3)
    reference, model = reference_of(start, batches, optimizer=adamw), copy.deepcopy(start)
    fit_watched(Trainer(model, optimizer=adamw, fidelity="exact", strategies=[strategy]), batches)
    assert drift(model, reference, start) < TOLERANCE["exact"]


@pytest.mark.parametrize("kind", [Autocast, Half])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sigmoid_and_bce_train_in_16_bits(kind, dtype):
    start = nn.Sequential(tower(2, outputs=1), nn.Sigmoid())
    batches = [(x, (x[:, :1] > 0).float()) for x, _ in classes()]
    reference = reference_of(start, batches, lambda m, b: F.binary_cross_entropy(m(b[0]), b[1]), optimizer=adamw)
    model = copy.deepcopy(start)
    Trainer(model, loss=nn.BCELoss(), optimizer=adamw, strategies=[kind(dtype, initial_scale=256)]).fit(batches)
    assert drift(model, reference, start) < TOLERANCE["standard"]


def test_a_gpu_without_native_bf16_gets_fp16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    start, batches = tower(4, 256), classes(2048)
    reference, model = reference_of(start, batches, optimizer=adamw), copy.deepcopy(start)
    result = Trainer(model, optimizer=adamw, strategies=["autocast"]).fit(batches)
    assert result.plan.strategies[0].dtype is torch.float16
    assert drift(model, reference, start) < TOLERANCE["standard"]


@pytest.mark.parametrize("layer", ["attention", "lstm"])
def test_a_gradient_penalty_goes_through_fused_kernels(layer):
    class Penalised(Trainer):
        def compute_loss(self, batch):
            x = batch[0].requires_grad_()
            output = self.model(x)
            (slope,) = self.grad((output[0] if layer == "lstm" else output)[..., 0].sum(), x)
            return slope.square().mean()

    model = nn.LSTM(64, 64) if layer == "lstm" else nn.TransformerEncoderLayer(64, 2, 64, 0.0, batch_first=True)
    losses = Penalised(model, lr=1e-2).fit([(torch.randn(4, 16, 64),)] * 10).losses
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("short_by", [300 * MB, 1200 * MB])
def test_the_minimum_that_a_refusal_names_works(short_by):
    model, batches = (
        tower(8, 1024, block=lambda w: Residual(w, nn.BatchNorm1d(4 * w))),
        classes(16384, count=2),
    )
    options = {"optimizer": adamw, "fidelity": "exact"}
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(BudgetError) as refusal:
        fit_watched(Trainer(model, idle_bytes() + 1400 * MB - short_by, **options), batches)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    result = fit_watched(Trainer(model, refusal.value.minimum_bytes, **options), batches)
    assert len(result.losses) == 2


def test_a_larger_batch_gets_a_leaner_plan_and_short_ones_keep_theirs():
    start = tower(8, 512)
    batches = [*classes(512), *classes(65536, count=1), *classes(512, count=5)]
    reference, model = reference_of(start, batches, optimizer=adamw), copy.deepcopy(start)
    result = fit_watched(Trainer(model, idle_bytes() + 1500 * MB, optimizer=adamw, fidelity="exact"), batches)
    assert drift(model, reference, start) < TOLERANCE["exact"]
    assert not names(result)


def test_a_wrong_cut_cannot_poison_the_context():
    class Graph(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = tower(2)

        def forward(self, x, neighbour):
            return self.net(x + x[neighbour])

    start = Graph()
    batches = [(x, torch.randint(256, (256,)), y) for x, y in classes()]
    reference, model = reference_of(start, batches, optimizer=adamw), copy.deepcopy(start)
    Trainer(model, optimizer=adamw, fidelity="exact").fit(batches)
    assert drift(model, reference, start) < TOLERANCE["exact"]


def test_the_gpu_is_left_as_it_was_found():
    class Fails(Callback):
        def on_step_end(self, trainer):
            assert torch.cuda.get_per_process_memory_fraction() < 0.5
            raise KeyboardInterrupt

    model = tower()
    trainer = with_loss(default_loss)(model, idle_bytes() + 500 * MB, strategies=["half"], callbacks=[Fails()])
    trainer.plan(classes()[0])
    assert all(p.device.type == "cpu" for p in model.parameters())
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(classes())
    assert torch.cuda.get_per_process_memory_fraction() == 1.0
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("cuda", torch.float32)}
    assert_untouched(model)


def test_a_budget_above_what_is_free_is_clamped_with_a_note():
    trainer = Trainer(tower(), "2TB")
    with pytest.warns(UserWarning, match="is free"):
        trainer.fit(classes())
    assert trainer.budget <= torch.cuda.mem_get_info()[1]


def test_the_budget_holds_where_the_driver_does_not_tell(monkeypatch):
    budget = idle_bytes() + 900 * MB
    monkeypatch.setattr(DRIVER_BYTES, lambda device: None)
    result = fit_watched(Trainer(tower(8, 512), budget), classes(32768, count=2))
    assert len(result.losses) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_loader_workers_fork_beside_pinned_state():
    data = torch.utils.data.TensorDataset(torch.randn(16, 512), torch.randn(16, 512))
    loader = torch.utils.data.DataLoader(data, 8, num_workers=1, pin_memory=True, multiprocessing_context="fork")
    trainer = Trainer(flat(512), lr=1e-3, strategies=["offload_optimizer", "half"])
    first = trainer.fit(loader, epochs=2).losses
    assert trainer.fit(loader, epochs=2).losses[-1] < first[1]


HOG = """
import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - 700 * 10**6, dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


def test_another_process_takes_the_gpu_in_mid_run():
    class Neighbour(Callback):
        def on_step_end(self, trainer):
            if trainer.state.step == 2:
                torch.cuda.empty_cache()
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                self.process = exits.enter_context(subprocess.Popen([sys.executable, "-c", HOG], **pipes))
                self.process.stdout.readline()

    start, batches = tower(8, 512), classes(16384, count=4)
    reference, model = reference_of(start, batches, optimizer=adamw), copy.deepcopy(start)
    with ExitStack() as exits, pytest.warns(UserWarning, match="is free"):
        result = Trainer(model, "8GB", optimizer=adamw, fidelity="exact", callbacks=[Neighbour()]).fit(batches)
    assert names(result)
    assert drift(model, reference, start) < TOLERANCE["exact"]


def test_verify_falls_back_to_fewer_rows_and_then_to_the_host():
    trainer = Trainer(tower(16, 256), idle_bytes() + 1000 * MB, fidelity="exact")
    x, y = classes(8192 * 2, count=1)[0]
    for batch, way in (((x, y), "of 16384 rows"), ((x[None], y[None]), "on the host")):
        found = trainer.verify(batch)
        assert found
        assert way in str(found)


@pytest.mark.parametrize("quantized", [False, True], ids=["lora", "qlora"])
@pytest.mark.parametrize("fidelity", ["exact", "standard"])
def test_adapters(quantized, fidelity, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 8}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8192, **sizes)).save_pretrained(tmp_path)
    options = {"dtype": torch.float32 if fidelity == "exact" else torch.bfloat16}
    if quantized:
        pytest.importorskip("bitsandbytes")
        four_bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=options["dtype"],
            bnb_4bit_use_double_quant=True,
        )
        options |= {"quantization_config": four_bits, "device_map": {"": 0}}

    def build():
        seed(0)
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path, **options)
        return peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))

    def adapters(model):
        return nn.ParameterList(p.detach().cpu().clone() for p in model.parameters() if p.requires_grad)

    batches, model = tokens(16, 512, 8192), build()
    start = adapters(model)
    torch.cuda.reset_peak_memory_stats()
    plain_loop(model.cuda().train(), [on_gpu(batch) for batch in batches])
    plain_bytes, expected, model = torch.cuda.max_memory_allocated(), adapters(model), build()
    dtypes = [parameter.dtype for parameter in model.parameters()]
    fit_watched(Trainer(model, idle_bytes() + plain_bytes // 3, optimizer=sgd, fidelity=fidelity), batches)
    assert drift(adapters(model), expected, start) < TOLERANCE[fidelity]
    assert [parameter.dtype for parameter in model.parameters()] == dtypes
