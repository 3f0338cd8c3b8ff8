"""The larger jobs: 8B models, long sequences, two models at once, large contrastive batches and a 3D scan."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from workloads import Batch, Workload, llama, text

VOCABULARY, LONG = 128256, 65536


class WithLoss(nn.Module):
    def __init__(self, inner: nn.Module, loss: Callable[[nn.Module, Batch], Tensor]) -> None:
        super().__init__()
        self.inner, self.loss = inner, loss

    def forward(self, **batch: Tensor) -> dict[str, Tensor]:
        return {"loss": self.loss(self.inner, batch)}


def beside_a_frozen_one() -> nn.Module:
    return nn.ModuleDict({"trained": llama(), "frozen": llama().bfloat16().requires_grad_(False)})


def llama_8b() -> nn.Module:
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def llama_8b_with_lora() -> nn.Module:
    import peft

    return peft.get_peft_model(llama_8b(), peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def experts() -> nn.Module:
    """1.4B parameters in bf16. Each token goes to 8 of 32 experts."""
    sizes = {"vocab_size": 49152, "hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 24}
    counts = {"num_experts": 32, "num_experts_per_tok": 8, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.Qwen3MoeConfig(**sizes, **counts, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def clip() -> nn.Module:
    return WithLoss(transformers.CLIPModel(transformers.CLIPConfig()), lambda m, b: m(**b, return_loss=True).loss)


def captioned_images() -> Batch:
    return {"input_ids": torch.randint(49407, (1024, 77)), "pixel_values": torch.randn(1024, 3, 224, 224)}


def bert() -> nn.Module:
    return transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)


def preference(models: nn.Module, batch: Batch) -> Tensor:
    def log_likelihood(model: nn.Module) -> Tensor:
        log_probs = model(input_ids=ids).logits[:, :-1].float().log_softmax(-1)
        return log_probs.gather(-1, ids[:, 1:, None]).sum((1, 2))

    ids = batch["input_ids"]
    with torch.no_grad():
        reference = log_likelihood(models.frozen)
    chosen, rejected = (log_likelihood(models.trained) - reference).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def distillation(models: nn.Module, batch: Batch) -> Tensor:
    with torch.no_grad():
        teacher = (models.frozen(input_ids=batch["input_ids"]).logits.float() / 2).softmax(-1)
    student = models.trained(input_ids=batch["input_ids"]).logits.float().log_softmax(-1)
    return F.kl_div(student.flatten(0, 1), teacher.flatten(0, 1), reduction="batchmean")


def in_batch_negatives(model: nn.Module, batch: Batch) -> Tensor:
    queries, documents = (F.normalize(model(input_ids=ids).last_hidden_state.mean(1)) for ids in batch.values())
    return F.cross_entropy(20 * queries @ documents.T, torch.arange(len(queries), device=queries.device))


def pairs() -> Batch:
    return {"queries": torch.randint(30522, (4096, 128)), "documents": torch.randint(30522, (4096, 128))}


class UNet3d(nn.Module):
    """Four levels of 32 to 256 channels, each with two convolutions and instance norms."""

    def __init__(self) -> None:
        super().__init__()
        widths = [32, 64, 128, 256]
        self.encoder = nn.ModuleList(self.level(*pair) for pair in pairwise([1, *widths]))
        self.decoder = nn.ModuleList(self.level(wide + narrow, narrow) for wide, narrow in pairwise(widths[::-1]))
        self.classifier = nn.Conv3d(widths[0], 4, 1)

    @staticmethod
    def level(inputs: int, outputs: int) -> nn.Module:
        layers = nn.Sequential()
        for channels in (inputs, outputs):
            convolution = nn.Conv3d(channels, outputs, 3, padding=1)
            layers.extend([convolution, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()])
        return layers

    def forward(self, scan: Tensor, labels: Tensor) -> dict[str, Tensor]:
        features: list[Tensor] = []
        for level in self.encoder:
            features.append(level(F.max_pool3d(features[-1], 2) if features else scan))
        for level in self.decoder:
            features.append(level(torch.cat([F.interpolate(features.pop(), scale_factor=2.0), features.pop()], 1)))
        return {"loss": F.cross_entropy(self.classifier(features.pop()).float(), labels)}


def tokens(rows: int, length: int) -> Callable[[], list[Batch]]:
    return lambda: [text(rows, length, VOCABULARY)]


def volume() -> Batch:
    return {"scan": torch.randn(1, 1, 256, 256, 256), "labels": torch.randint(4, (1, 256, 256, 256))}


JOBS = {
    "clipped": Workload(llama, tokens(2, 2048), accumulate=4, clip_norm=1.0),
    "lora8b": Workload(llama_8b_with_lora, tokens(2, 2048)),
    "lora8b-long": Workload(llama_8b_with_lora, tokens(1, LONG), has_long_steps=True, baseline=None),
    "full8b": Workload(llama_8b, tokens(8, 2048), has_long_steps=True, baseline=None, fills_the_host=True),
    "long": Workload(llama, tokens(1, LONG), has_long_steps=True, baseline="recompute"),
    "dpo": Workload(lambda: WithLoss(beside_a_frozen_one(), preference), tokens(8, 1024)),
    "distil": Workload(lambda: WithLoss(beside_a_frozen_one(), distillation), tokens(2, 4096)),
    "embed": Workload(
        lambda: WithLoss(bert(), in_batch_negatives), lambda: [pairs()], has_long_steps=True, baseline=None
    ),
    "volume": Workload(UNet3d, lambda: [volume()]),
    "clip": Workload(clip, lambda: [captioned_images()]),
    "experts": Workload(experts, lambda: [text(8, 2048, 49152)]),
}
