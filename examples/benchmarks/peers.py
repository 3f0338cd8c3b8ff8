"""The libraries that specialise in a job: Liger's fused losses, and sentence-transformers' cached one."""

from typing import Any

import loop
import torch
from clock import Clock
from hand import liger_and_recompute
from jobs import WithLoss
from torch import Tensor, nn
from workloads import Batch

_MINI_BATCH_SIZES = (512, 384, 256, 192, 128, 96, 64, 48, 32, 16)


def liger_preference(model: WithLoss, loader: list[Batch], clock: Clock) -> dict[str, Any]:
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss

    def loss(models: nn.Module, batch: Batch) -> Tensor:
        ids, (trained, frozen) = batch["input_ids"], _hidden_states(models, batch)
        reference = {"ref_input": frozen[:, :-1], "ref_weight": models.frozen.lm_head.weight}
        return fused(models.trained.lm_head.weight, trained[:, :-1], ids[:, 1:], **reference)[0]

    fused = LigerFusedLinearDPOLoss(beta=0.1)
    return _with_liger(WithLoss(model.inner, loss), loader, clock) | {"recipe": "Liger's fused DPO loss, checkpointing"}


def liger_distillation(model: WithLoss, loader: list[Batch], clock: Clock) -> dict[str, Any]:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    def loss(models: nn.Module, batch: Batch) -> Tensor:
        student, teacher = (hidden.flatten(0, 1) for hidden in _hidden_states(models, batch))
        heads = models.trained.lm_head.weight, models.frozen.lm_head.weight
        return fused(student, heads[0], teacher / 2, heads[1], batch["input_ids"].flatten())

    fused = LigerFusedLinearJSDLoss(weight_hard_loss=0, weight_soft_loss=1, beta=0)  # That is the forward KL.
    return _with_liger(WithLoss(model.inner, loss), loader, clock) | {"recipe": "Liger's fused JSD loss, checkpointing"}


def _hidden_states(models: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        frozen = models.frozen.model(input_ids=batch["input_ids"]).last_hidden_state
    return models.trained.model(input_ids=batch["input_ids"]).last_hidden_state, frozen


def _with_liger(model: WithLoss, loader: list[Batch], clock: Clock) -> dict[str, Any]:
    for each in model.inner.values():
        liger_and_recompute(each)
    return {"loss": loop.run(loop.plain(model), loader, 1, clock)}


class _MeanPooled(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, features: Batch) -> Batch:
        return {"sentence_embedding": self.encoder(input_ids=features["input_ids"]).last_hidden_state.mean(1)}


def cached_negatives(model: WithLoss, loader: list[Batch], clock: Clock) -> dict[str, Any]:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    def train_on(size: int) -> None:
        def step(batches: list[Batch]) -> Tensor:
            optimizer.zero_grad()
            # The loss runs the encoder again inside backward, and so that needs autocast too.
            with torch.autocast("cuda", torch.bfloat16):
                loss = cached([{"input_ids": ids.cuda(non_blocking=True)} for ids in batches[0].values()], None)
                loss.backward()
            optimizer.step()
            return loss

        clock.restart()
        cached = CachedMultipleNegativesRankingLoss(encoder, mini_batch_size=size)
        report["loss"] = loop.run(step, loader, 1, clock)

    encoder, report = SentenceTransformer(modules=[_MeanPooled(model.inner)]), dict[str, Any]()
    optimizer = torch.optim.AdamW(encoder.parameters(), lr=loop.RATE, fused=True)
    size = loop.with_largest_that_fits(_MINI_BATCH_SIZES, train_on)
    return report | {"recipe": f"sentence-transformers' cached loss, {size} rows at a time"}
