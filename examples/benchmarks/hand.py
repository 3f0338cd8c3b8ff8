"""Configurations set by hand, in PyTorch with Liger's and FlashOptim's kernels and without lean_trainer."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from loop import RATE, Step, backward, plain
from rows import Row
from streamed_adamw import StreamedAdamW
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.gpt2 import modeling_gpt2
from workloads import Batch


class Recipe(NamedTuple):
    description: str
    build: Callable[[nn.Module], Step]


def liger_and_recompute(model: nn.Module) -> nn.Module:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return model


def streamed(model: nn.Module, resident_bytes: float) -> Step:
    optimizer = StreamedAdamW(model, RATE, resident_bytes)

    def step(batches: list[Batch]) -> Tensor:
        loss = backward(model, batches)
        optimizer.wait()
        return loss

    return step


def flash(model: nn.Module) -> Step:
    from flashoptim import FlashAdamW, enable_gradient_release

    for parameter in model.parameters():  # Not the buffers: rotary frequencies need fp32.
        parameter.data = parameter.data.bfloat16()
    optimizer = FlashAdamW(model.cuda().parameters(), lr=RATE)
    enable_gradient_release(model, optimizer)

    def step(batches: list[Batch], _owner: object = optimizer) -> Tensor:  # The hooks hold the optimizer weakly.
        return backward(model, batches)

    return step


def graphed(model: nn.Module, pieces: int) -> Step:
    """Captures forward and backward for one piece of the batch, and replays them for each."""
    optimizer = torch.optim.AdamW(model.cuda().parameters(), lr=RATE, fused=True)
    graph, inputs, total = torch.cuda.CUDAGraph(), {}, torch.zeros((), device="cuda")

    def one_piece() -> None:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(**inputs)["loss"] / pieces
        loss.backward()
        total.add_(loss.detach())

    def capture(batch: Batch) -> None:
        inputs.update({name: tensor.chunk(pieces)[0].cuda() for name, tensor in batch.items()})
        for parameter in model.parameters():  # The graph adds to gradients that stay where they are.
            parameter.grad = torch.zeros_like(parameter)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            one_piece()
            one_piece()
        with torch.cuda.graph(graph, stream=side):
            one_piece()
        torch.cuda.synchronize()

    def step(batches: list[Batch]) -> Tensor:
        (batch,) = batches
        if not inputs:
            capture(batch)
        optimizer.zero_grad(set_to_none=False)
        total.zero_()
        for piece in range(pieces):
            for name, tensor in batch.items():
                inputs[name].copy_(tensor.chunk(pieces)[piece], non_blocking=True)
            graph.replay()
        optimizer.step()
        return total

    return step


def gpt2(model: nn.Module) -> Step:
    # During a capture transformers builds a dense mask, which rules out the causal kernel. No row is padded.
    modeling_gpt2.create_causal_mask = lambda *args, **kwargs: None
    for block in model.transformer.h:  # The same function in one kernel, which saves one tensor instead of four.
        block.mlp.act = nn.GELU(approximate="tanh")
    return graphed(model, pieces=8)


def resnet(model: nn.Module) -> Step:
    stages = model.resnet.encoder.stages[:-1]  # The last one's activations are small enough to keep.
    for block in [model.resnet.embedder, *(layer for stage in stages for layer in stage.layers)]:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
    return graphed(model.to(memory_format=torch.channels_last), pieces=1)


RECIPES = {
    Row("llama", "12GB"): Recipe(
        "bf16, Liger, recompute, streamed state", lambda model: streamed(liger_and_recompute(model), 3.5e9)
    ),
    Row("llama", "12GB", "compressed"): Recipe(
        "Liger, recompute, FlashAdamW inside backward", lambda model: flash(liger_and_recompute(model))
    ),
    Row("llama", "24GB"): Recipe("autocast, Liger, recompute", lambda model: plain(liger_and_recompute(model))),
    Row("t5", "12GB"): Recipe("bf16, streamed state", lambda model: streamed(model, 5e9)),
    Row("gpt2", "12GB"): Recipe("autocast, fused GELU, 8 pieces in a CUDA graph", gpt2),
    Row("resnet", "7GB"): Recipe("autocast, channels-last, recompute, a CUDA graph", resnet),
    Row("mlp", "4.5GB", "compressed"): Recipe("FlashAdamW inside backward", flash),
    Row("uneven", "10GB"): Recipe("autocast, Liger, recompute", lambda model: plain(liger_and_recompute(model))),
}
