"""What is compiled beside the blocks that train: a teacher's blocks, and a loss that works on chunks of logits."""

import re

import pytest
import torch
import torch.nn.functional as F
from internals import INDUCTOR, _compilations, _torch
from stand_ins import quick_compiler_fixture  # noqa: F401
from support import Language, compare_on, in_force, sgd, tokens
from torch import nn


def pair():
    teacher = Language(width=32)
    return nn.ModuleDict({"student": Language(width=32), "teacher": teacher.requires_grad_(False)})


def logits_of(model, ids):
    hidden = model.embedding(ids)
    for block in model.blocks:
        hidden = block(hidden)
    return model.head(hidden).float()


def distillation(models, batch):
    with torch.no_grad():
        target = (logits_of(models.teacher, batch["input_ids"]) / 2).softmax(-1)
    guess = logits_of(models.student, batch["input_ids"]).log_softmax(-1)
    return F.kl_div(guess.flatten(0, 1), target.flatten(0, 1), reduction="batchmean")


@pytest.mark.parametrize("precision", [[], ["half"]], ids=str)
def test_a_teachers_blocks_and_the_chunks_of_the_loss_are_compiled(gpu, quick_compiler, monkeypatch, precision):
    graphs, inductor, before = [], _torch.inductor, len(_compilations)
    monkeypatch.setattr(INDUCTOR, lambda graph, *rest: graphs.append(graph.code) or inductor(graph, *rest))
    strategies = ["compile", "chunked_loss", *precision]
    result = compare_on(gpu, pair(), tokens(4, 16, count=2), strategies, loss=distillation, optimizer=sgd)
    assert in_force(result) >= set(strategies)
    assert len(_compilations) - before == 2
    chunks = [code for code in graphs if "softmax" in code]
    assert chunks and not any("aten.mm" in code for code in chunks)


def test_blocks_that_generate_are_left_alone(gpu, quick_compiler):
    def loss(models, batch):
        with torch.no_grad():
            mean = sum(logits_of(models.teacher, batch["input_ids"][:, :length]).mean() for length in (3, 4, 5))
        return models.student(**batch)["loss"] * (1 + mean)

    before = len(_compilations)
    result = compare_on(gpu, pair(), tokens(4, 16, count=2), ["compile"], loss=loss, optimizer=sgd)
    assert "compile" in in_force(result) and len(_compilations) - before == 1


def test_what_cannot_be_compiled_there_costs_the_other_blocks_nothing(gpu, quick_compiler, monkeypatch):
    def choosy(graph, inputs, options):
        if "softmax" in graph.code or not torch.is_grad_enabled():
            raise RuntimeError("not this one")
        return _torch.unfused(graph, inputs)

    monkeypatch.setattr(INDUCTOR, choosy)
    strategies = ["compile", "chunked_loss"]
    result = compare_on(gpu, pair(), tokens(4, 16, count=2), strategies, loss=distillation, optimizer=sgd)
    assert "fuses the kernels of the blocks; not of those under no_grad" in str(result.plan)


def test_chunks_that_differ_in_every_step_are_soon_left_alone(gpu, quick_compiler, monkeypatch):
    def loss(model, batch):
        return (logits_of(model, batch["input_ids"]) / batch["temperature"].item()).logsumexp(-1).mean()

    seen = set()
    monkeypatch.setattr(
        INDUCTOR, lambda graph, inputs, _: seen.update(re.findall(r"\b[2-9]\.5\b", graph.code)) or graph
    )
    batches = [batch | {"temperature": torch.tensor(2.5 + at)} for at, batch in enumerate(tokens(4, 16, count=5))]
    compare_on(gpu, Language(), batches, ["compile", "chunked_loss"], loss=loss, optimizer=sgd)
    assert 1 <= len(seen) <= 3
