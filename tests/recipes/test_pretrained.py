"""Real pretrained models fine-tune on real text in a fraction of the plain loop's memory."""

import pydoc_data.topics

import pytest
import torch
from support import (
    plain_peak,
)

from lean_trainer import Trainer

pytestmark = [
    pytest.mark.download,
    pytest.mark.skipif(
        not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="takes many minutes without bf16 kernels"
    ),
]
transformers = pytest.importorskip("transformers")


def prose(name, rows, length):
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:40_000]
    return (
        transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
        .input_ids[0, : rows * length]
        .view(rows, length)
    )


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google/flan-t5-small"])
def test_fine_tuning_in_60_percent_of_the_plain_peak(name):
    try:
        ids = prose(name, 6, 192)
    except OSError:
        pytest.skip(f"cannot download {name}")
    if "t5" in name:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        batch = {"input_ids": ids[:, :128].clone(), "labels": ids[:, 128:].clone()}
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        batch = {"input_ids": ids, "labels": ids}
    budget = int(0.6 * plain_peak(model.train(), [batch] * 2, optimizer=torch.optim.AdamW))
    trainer = Trainer(model.eval(), budget, optimizer="adamw", lr=2e-4, fidelity="standard")
    result = trainer.fit([batch] * 3)
    assert result.peak_bytes <= budget
    assert result.plan.predicted_bytes == pytest.approx(result.peak_bytes, rel=0.1)
    assert result.losses[-1] < result.losses[0] - 0.2
