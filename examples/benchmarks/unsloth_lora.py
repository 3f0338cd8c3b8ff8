"""LoRA with Unsloth. It patches transformers as it is imported, so it runs in a new interpreter and loads a folder."""

import os
from pathlib import Path
from typing import Any

import torch
from clock import Clock


def save_base(model: Any, folder: Path) -> dict[str, Any]:
    """Takes the adapters off the model, so call it in a child."""
    from workloads import numbers_tokenizer

    model.unload().save_pretrained(folder)
    numbers_tokenizer(model.config.vocab_size).save_pretrained(folder)
    return {}


def train(folder: Path, batch: dict[str, Any], steps: tuple[int, int]) -> dict[str, Any]:
    """The `batch` holds lists."""
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    os.chdir(folder)  # It writes a cache of patched code there.
    from unsloth import FastLanguageModel  # isort: skip

    import loop

    rows, length = len(batch["input_ids"]), len(batch["input_ids"][0])
    model, _ = FastLanguageModel.from_pretrained(str(folder), length, torch.bfloat16, load_in_4bit=False)
    model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=8, use_gradient_checkpointing="unsloth")
    loader = [{name: torch.tensor(values).pin_memory() for name, values in batch.items()}] * steps[0]
    clock = Clock(*steps)
    report = {"loss": loop.run(loop.plain(model.train()), loader, 1, clock), "recipe": "Unsloth"} | clock.report()
    return report | {"samples_per_second": rows / report["seconds"]}
