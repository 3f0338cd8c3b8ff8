"""A quick sample of the catalogue. `python tests/sweep.py` runs all of it."""

import pytest
from architectures import ARCHITECTURES

QUICK = ["gpt2", "qwen2_moe", "bert", "t5", "resnet", "wav2vec2", "lora-llama", "convnext_atto", "nn.Transformer"]


@pytest.mark.parametrize("name", QUICK)
def test_trains_like_the_plain_loop_in_half_of_its_memory(name):
    architecture = ARCHITECTURES[name]
    for package in architecture.needs:
        pytest.importorskip(package)
    comparison = architecture.compare(*architecture.build())
    assert comparison.result.plan.fidelity == "exact"
    assert comparison.share <= 0.5
