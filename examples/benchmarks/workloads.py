"""The shapes that the speed and memory figures are quoted on. Weights and data are random."""

import random
from collections.abc import Callable
from typing import NamedTuple

import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

Batch = dict[str, Tensor]


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    #: The loader repeats these.
    cycle: Callable[[], list[Batch]]
    accumulate: int = 1
    clip_norm: float | None = None
    #: Whether a step takes seconds, so that the second is timed.
    has_long_steps: bool = False
    #: "recompute" where a plain step fits no GPU, and None where nothing but a peer is compared.
    baseline: str | None = "plain"
    fills_the_host: bool = False

    @property
    def steps(self) -> tuple[int, int]:
        """How many to run, and how many of those are not timed."""
        return (2, 1) if self.has_long_steps else (16, 8)


def text(rows: int, length: int, vocabulary: int) -> Batch:
    ids = torch.randint(vocabulary, (rows, length))
    return {"input_ids": ids, "labels": ids.clone()}


def numbers_tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    """Each token is its own number."""
    vocabulary = {"<unk>": 0, "<end>": 1, "<pad>": 2} | {str(n): n for n in range(3, size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<pad>")


def llama() -> nn.Module:
    """The shape of Llama 3.2 1B."""
    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    attention = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    config = transformers.LlamaConfig(**sizes, **attention, tie_word_embeddings=True, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def gpt2() -> nn.Module:
    """GPT-2 medium, with dropout."""
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=1024, n_layer=24, n_head=16, use_cache=False))


class EncoderClassifier(nn.Module):
    """The encoder of Flan-T5-XL, pooled into two classes."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {
            "vocab_size": 32128,
            "d_model": 2048,
            "d_ff": 5120,
            "d_kv": 64,
            "num_heads": 32,
            "num_layers": 24,
        }
        config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", use_cache=False)
        self.encoder = transformers.T5EncoderModel(config)
        self.head = nn.Linear(config.d_model, 2)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.encoder(input_ids=input_ids).last_hidden_state.mean(dim=1))
        return {"loss": F.cross_entropy(logits.float(), labels)}


def resnet() -> nn.Module:
    """ResNet-50, whose BatchNorm rules out splitting the batch."""
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))


class WideNetwork(nn.Module):
    """Nearly all weights and no activations."""

    def __init__(self, width: int = 8192) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(8)))

    def forward(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"loss": F.mse_loss(self.layers(x).float(), y.float())}


def small_llama() -> nn.Module:
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16, "num_attention_heads": 16}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32000, use_cache=False, **sizes))


def uneven_text(batches: int, rows: int, longest: int, vocabulary: int) -> list[Batch]:
    """Each batch has a length of its own. Padding is on the right, where causal attention needs no mask for it."""
    draw = random.Random(0)
    cycle = [text(rows, length, vocabulary) for length in draw.sample(range(longest // 8, longest + 1), batches)]
    for batch in cycle:
        length = batch["labels"].shape[1]
        for row in range(1, rows):
            end = draw.randint(length // 2, length)
            batch["input_ids"][row, end:], batch["labels"][row, end:] = 0, -100
    return cycle


WORKLOADS = {
    "llama": Workload(llama, lambda: [text(8, 2048, 128256)]),
    "gpt2": Workload(gpt2, lambda: [text(16, 1024, 50257)]),
    "t5": Workload(
        EncoderClassifier,
        lambda: [{"input_ids": torch.randint(32128, (1, 512)), "labels": torch.randint(2, (1,))}],
    ),
    "resnet": Workload(
        resnet, lambda: [{"pixel_values": torch.randn(256, 3, 224, 224), "labels": torch.randint(1000, (256,))}]
    ),
    "mlp": Workload(WideNetwork, lambda: [{"x": torch.randn(256, 8192), "y": torch.randn(256, 8192)}]),
    # A cycle is four updates, so the warm-up and the measured steps are two whole cycles each.
    "uneven": Workload(small_llama, lambda: uneven_text(16, 8, 2048, 32000), accumulate=4),
}
