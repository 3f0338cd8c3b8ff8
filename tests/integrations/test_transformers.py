import contextlib
import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from hosts import arguments, language_job, llama, logs_of, same_training, texts, tokenizer
from safetensors.torch import load_file
from support import Outside, assert_same_bits, drift, peak_of

from lean_trainer.integrations.transformers import budgeted

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 12}


def test_it_trains_evaluates_and_logs_as_the_host_does_in_half_the_memory(capsys):
    make = language_job(**EVALUATING | {"per_device_eval_batch_size": 4}, include_num_input_tokens_seen="all")
    runs = same_training(hf.Trainer, make, llama(6, attention_dropout=0.1), share=0.5)
    assert "checkpointing" in runs.strategies
    assert capsys.readouterr().out.count("Plan for") >= 1
    assert "checkpointing" in str(runs.lean.memory)
    assert type(runs.lean).__name__ == "Trainer" and isinstance(runs.lean, hf.Trainer)


def classifier_job():
    words = tokenizer()
    data = [{**words(text), "labels": at % 3} for at, text in enumerate(texts(19))]
    config = hf.BertConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, num_labels=3)
    config.update({"intermediate_size": 32, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})

    def make(kind, model):
        return kind(model=model, args=arguments(), train_dataset=data, processing_class=words)

    return make, hf.BertForSequenceClassification(config)


class MeanOverOwnTokens(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


@pytest.mark.parametrize("strategies", [[], ["microbatch"]])
def test_each_batch_keeps_the_weight_that_the_host_gives_it(strategies):
    """Batches with fewer rows or tokens count as much as the others, unless the host says otherwise."""
    same_training(hf.Trainer, *classifier_job(), strategies=strategies)
    same_training(MeanOverOwnTokens, language_job(), llama(1), strategies=strategies)
    same_training(hf.Trainer, language_job(), llama(1), strategies=strategies)


class OwnStep(hf.Trainer):
    calls = 0

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        self.calls += 1
        loss = self.compute_loss(model, self._prepare_inputs(inputs)) * self.calls
        self.log({"calls": self.calls})
        self.accelerator.backward(loss)
        return loss.detach() / 7


def test_a_training_step_of_the_users_own_counts_and_logs_once():
    logged = Outside()

    class Listener(hf.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged.append(logs.get("calls"))

    runs = same_training(OwnStep, language_job(callbacks=[Listener()]), llama(), strategies=["checkpointing"])
    assert runs.lean.calls == 7
    assert list(filter(None, logged.take())) == 2 * [1, 2, 3, 4, 5, 6, 7]


def test_the_budgeted_class_can_be_subclassed_and_its_names_are_the_users():
    def subclass(base):
        class Own(base):
            def __init__(self, **arguments):
                super().__init__(**arguments)
                self.memory = []

            def _update(self, loss):
                self.memory.append(loss.item())
                return loss

            def training_step(self, model, inputs, count=None):
                skips = len(self.memory) == 2
                return self._update(torch.zeros(()) if skips else super().training_step(model, inputs, count))

        return Own

    make, start = language_job(), llama(1)
    plain, lean = (make(subclass(kind), copy.deepcopy(start)) for kind in (hf.Trainer, budgeted(hf.Trainer)))
    plain.train(), lean.train()
    assert lean.memory == pytest.approx(plain.memory, rel=1e-4)
    assert drift(lean.model, plain.model, start) < 1e-3


def test_weights_that_a_callback_unfreezes_count_in_the_norm():
    class Unfreezing(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.requires_grad_(True)

    (model := llama(1)).model.embed_tokens.requires_grad_(False)
    same_training(hf.Trainer, language_job(callbacks=[Unfreezing()]), model)


def test_a_callback_sees_and_changes_the_clipped_gradient_once(gpu):
    class Masking(hf.TrainerCallback):
        def __init__(self):
            self.norms = []

        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            self.norms.append(float(model.model.norm.weight.grad.norm()))
            model.lm_head.weight.grad.zero_()

    runs = same_training(hf.Trainer, language_job(callbacks=[Masking()]), llama(), strategies=["offload_weights"])
    plain, lean = (each.pop_callback(Masking).norms for each in (runs.plain, runs.lean))
    assert lean == pytest.approx(plain, rel=1e-3)


def test_the_hosts_precision_and_checkpointing_just_work(each_device):
    make = language_job(bf16=True, gradient_checkpointing=True)
    runs = same_training(hf.Trainer, make, llama(), tolerance=2e-2)
    assert not runs.strategies and runs.lean.model.model.layers[0].gradient_checkpointing


@pytest.mark.gpu
def test_the_hosts_fp16_is_left_to_the_plan(tmp_path):
    make = language_job(fp16=True, save_strategy="steps", save_steps=2)
    runs = same_training(hf.Trainer, make, llama(), tolerance=5e-2, fidelity="standard")
    make(hf.Trainer, llama()).train(str(Path(runs.lean.args.output_dir, "checkpoint-2")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checkpoint_loses_no_bit_resumes_under_another_plan_and_opens_without_a_budget(gpu, dtype):
    make = language_job(optim="adamw_torch_fused", learning_rate=1e-3, save_strategy="steps", save_steps=2)
    start = llama().to(dtype)
    whole = make(
        budgeted(hf.Trainer, strategies=["half", "offload_optimizer"], exclude=["compile"]), copy.deepcopy(start)
    )
    whole.train()
    folder = Path(whole.args.output_dir, "checkpoint-2")
    stored = load_file(folder / "model.safetensors")["lm_head.weight"]
    assert stored.dtype is dtype and (dtype is torch.bfloat16 or not torch.equal(stored, stored.bfloat16().float()))
    resumed = make(budgeted(hf.Trainer, strategies=["half", "offload_weights"]), llama().to(dtype))
    resumed.train(str(folder))
    if gpu.type == "cpu":
        assert_same_bits(resumed.model, whole.model)
    plain = make(hf.Trainer, llama().to(dtype))
    plain.train(str(folder))
    assert max(drift(each.model, whole.model, start) for each in (resumed, plain)) < 0.3


def test_the_best_model_comes_back_whole():
    settings = {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    trainer = language_job(**EVALUATING, **settings)(budgeted(hf.Trainer, strategies=["half"]), llama())
    trainer.train()
    best = load_file(Path(trainer.state.best_model_checkpoint, "model.safetensors"))
    torch.testing.assert_close(trainer.model.state_dict(), best, rtol=0, atol=0)


def test_a_batch_too_large_to_evaluate_is_split_and_gives_the_hosts_result():
    make, model = language_job(**EVALUATING), llama()
    plain, lean = (make(kind, model) for kind in (hf.Trainer, budgeted(hf.Trainer, "600kB", fidelity="exact")))
    assert lean.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-6)
    ours, theirs = (each.predict(each.eval_dataset) for each in (lean, plain))
    np.testing.assert_allclose(ours.predictions, theirs.predictions, atol=1e-5)
    assert peak_of(lean.evaluate, model)[0] <= 630_000 < peak_of(plain.evaluate, model)[0]
    frozen = make(budgeted(hf.Trainer, fidelity="exact"), model.requires_grad_(False))
    assert frozen.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-6)


def test_seq2seq_generates_as_the_host_does(gpu):
    words = tokenizer()
    data = [{**words(text), "labels": words(text)["input_ids"][:6]} for text in texts(8)]
    sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=2, pad_token_id=2))

    def make(kind, model):
        settings = {"predict_with_generate": True, "generation_max_length": 5, "max_steps": 2, **EVALUATING}
        return kind(
            model=model,
            args=arguments(hf.Seq2SeqTrainingArguments, **settings),
            train_dataset=data,
            eval_dataset=data,
            data_collator=hf.DataCollatorForSeq2Seq(words, model),
            compute_metrics=lambda found: {"tokens": found.predictions.sum()},
        )

    runs = same_training(hf.Seq2SeqTrainer, make, model, strategies=["offload_weights"])
    assert any("eval_tokens" in line for line in logs_of(runs.lean))


class Adversarial(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        self.direction = model.lm_head.weight.grad
        return loss


class Twice(hf.Trainer):
    def training_step(self, *args):
        return super().training_step(*args) + super().training_step(*args)


@pytest.mark.parametrize(("kind", "message"), [(Adversarial, "on_pre_optimizer_step"), (Twice, "backward twice")])
def test_a_training_step_that_needs_its_gradient_is_refused_before_any_update(kind, message):
    model = llama(1)
    trainer = language_job()(budgeted(kind), copy.deepcopy(model))
    with pytest.raises(NotImplementedError, match=message):
        trainer.train()
    assert_same_bits(trainer.model, model)


def test_what_cannot_work_is_refused_with_its_remedy():
    for name, message in (("deepspeed", "DeepSpeed.*Remove deepspeed="), ("fsdp", "FSDP.*Remove fsdp=")):
        setattr(args := arguments(), name, "on")
        with pytest.raises(ValueError, match=message):
            budgeted(hf.Trainer)(llama(1), args)
    (model := llama(1)).hf_device_map = {"model": 0, "lm_head": "cpu"}
    with pytest.raises(ValueError, match=r"device_map.*without one"):
        budgeted(hf.Trainer)(model, arguments())

    class Forgiving(hf.Trainer):
        def training_step(self, *args):
            with contextlib.suppress(torch.OutOfMemoryError):
                return super().training_step(*args)

    with pytest.raises(ValueError, match="catches running out of memory"):
        budgeted(Forgiving)
    with pytest.raises(TypeError, match="Pass the class"):
        budgeted(hf.Trainer(llama(1), arguments()))
    with pytest.raises(ValueError, match="Cannot read"):
        budgeted(hf.Trainer, "12 gigs of it")
    with pytest.raises(ValueError, match="shard_weights does not work"):
        budgeted(hf.Trainer, strategies="shard_weights")


@pytest.mark.gpu
def test_a_model_larger_than_the_budget_is_never_moved_whole():
    sizes = {"vocab_size": 64, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=10))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer = language_job(**EVALUATING, max_steps=2)(budgeted(hf.Trainer, "2.5GB"), model)
    assert torch.cuda.max_memory_allocated() - before < 1e8
    trainer.train()
    assert np.isfinite(trainer.evaluate()["eval_loss"]) and trainer.plan.predicted_bytes <= 2.5e9
    assert model.device.type == "cpu"
