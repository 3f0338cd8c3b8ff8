"""Other people's architectures, tiny and with random weights, each with batches of the kind that it trains on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from support import compare, seed
from torch import nn

ROWS, LENGTH, WIDTH, DEPTH, HEADS = 16, 48, 32, 6, 2
VOCABULARY, CLASSES, PIXELS = 256, 5, 32
PAD, IGNORED = 0, -100
STEPS = 2


@dataclass(frozen=True)
class Architecture:
    name: str
    family: str
    model: Callable
    batch: Callable
    needs: tuple = ("transformers",)
    loss: Callable | None = None
    lr: float = 0.01
    #: The budget, as a share of the plain loop's peak.
    share: float = 0.5

    def build(self):
        seed()
        return self.model().train(), [self.batch() for _ in range(STEPS)]

    def compare(self, model, batches, share=None):
        optimizer = partial(torch.optim.SGD, lr=self.lr, momentum=0.9)
        return compare(model, batches, share=share or self.share, loss=self.loss, optimizer=optimizer)


# Batches


def padded(length=LENGTH, rows=ROWS):
    lengths = torch.randint(length // 2, length + 1, (rows, 1))
    mask = torch.arange(length) < lengths
    return torch.randint(4, VOCABULARY, (rows, length)).masked_fill(~mask, PAD), mask


def text():
    ids, mask = padded()
    return {"input_ids": ids, "attention_mask": mask.long()}


def targets(length, rows=ROWS):
    ids, mask = padded(length, rows)
    return ids.masked_fill(~mask, IGNORED)


def next_tokens():
    batch = text()
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)}


def masked_tokens():
    batch = next_tokens()
    return batch | {"labels": batch["labels"].masked_fill(torch.rand(ROWS, LENGTH) > 0.15, IGNORED)}


def labelled_texts():
    return text() | {"labels": torch.randint(CLASSES, (ROWS,))}


def tagged_tokens():
    batch = next_tokens()
    return batch | {"labels": torch.where(batch["labels"] == IGNORED, IGNORED, batch["labels"] % CLASSES)}


def answer_spans():
    starts = torch.randint(LENGTH // 4, (ROWS,))
    return text() | {"start_positions": starts, "end_positions": starts + 3}


def translations():
    return text() | {"labels": targets(32)}


def images(pixels=PIXELS):
    return {"pixel_values": torch.randn(ROWS, 3, pixels, pixels)}


def labelled_images(pixels=PIXELS):
    return images(pixels) | {"labels": torch.randint(CLASSES, (ROWS,))}


def image_pairs(pixels=64):
    return tuple(labelled_images(pixels).values())


def segmented_images():
    labels = torch.randint(CLASSES, (ROWS, PIXELS, PIXELS))
    return images() | {"labels": labels.masked_fill(torch.rand(labels.shape) < 0.1, 255)}


def captioned_images():
    return images() | text() | {"return_loss": True}


def boxed_images(pixels=PIXELS):
    counts = torch.randint(1, 4, (ROWS,)).tolist()
    labels = [{"class_labels": torch.randint(CLASSES, (n,)), "boxes": 0.2 + 0.3 * torch.rand(n, 4)} for n in counts]
    return images(pixels) | {"labels": labels}


def waveforms():
    mask = padded(1000)[1]
    return {"input_values": torch.randn(mask.shape) * mask, "attention_mask": mask.long(), "labels": targets(8)}


def spectrograms():
    return {"input_features": torch.randn(ROWS, 16, 2 * LENGTH), "labels": targets(24)}


def labelled_spectrograms():
    return {"input_values": torch.randn(ROWS, 64, 32), "labels": torch.randint(CLASSES, (ROWS,))}


def token_pairs():
    return padded()[0], targets(LENGTH)


def source_and_target():
    target, mask = padded(33)
    return padded()[0], target[:, :-1], target.masked_fill(~mask, IGNORED)[:, 1:]


# Models

# Each configuration takes those of these that it has a field for.
SIZES = {
    name: value
    for value, names in [
        (VOCABULARY, "vocab_size"),
        (WIDTH, "hidden_size d_model n_embd dim embedding_size pooler_hidden_size word_embed_proj_dim projection_dim"),
        (2 * WIDTH, "intermediate_size d_ff d_inner ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim"),
        (WIDTH, "moe_intermediate_size shared_expert_intermediate_size"),
        (DEPTH, "num_hidden_layers n_layer n_layers"),
        (4, "num_layers num_decoder_layers encoder_layers decoder_layers num_experts num_local_experts"),
        (HEADS, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"),
        (WIDTH // HEADS, "head_dim d_kv"),
        (2, "num_experts_per_tok eos_token_id"),
        (1, "num_key_value_heads bos_token_id decoder_start_token_id"),
        (PAD, "pad_token_id"),
        (64, "max_position_embeddings n_positions"),
        (PIXELS, "image_size"),
        (4, "patch_size"),
    ]
    for name in names.split()
}


def small(kind, **options):
    import transformers

    config = transformers.CONFIG_MAPPING[kind]
    fields = {*config().to_dict(), "decoder_start_token_id"}
    return config(**{name: value for name, value in SIZES.items() if name in fields} | options)


def hugging_face(kind, task, **options):
    """An option that is callable is a nested configuration, made only now so that this file needs no transformers."""
    import transformers

    options = {name: value() if callable(value) else value for name, value in options.items()}
    auto = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")
    return auto.from_config(small(kind, **{"num_labels": CLASSES} | options))


def entry(kind, family, task, batch, *, name=None, needs=(), lr=Architecture.lr, **options):
    model = partial(hugging_face, kind, task, **options)
    return Architecture(name or kind, family, model, batch, ("transformers", *needs), lr=lr)


def adapted(name, kind, task, batch, method, **options):
    def model():
        import peft

        return peft.get_peft_model(hugging_face(kind, task), getattr(peft, method)(**options))

    return Architecture(name, "peft", model, batch, ("transformers", "peft"), lr=0.1)


def from_timm(name, lr=Architecture.lr, **options):
    def model():
        import timm

        return timm.create_model(name, num_classes=CLASSES, **options)

    return Architecture(name, "timm", model, image_pairs, ("timm",), lr=lr)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, PAD)
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=4, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        return self.head(self.lstm(self.embedding(ids))[0])


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, PAD)
        self.transformer = nn.Transformer(WIDTH, HEADS, 4, 4, 2 * WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, source, target):
        future = torch.ones(target.size(1), target.size(1), dtype=torch.bool, device=target.device).triu(1)
        masks = {"src_key_padding_mask": source == PAD, "memory_key_padding_mask": source == PAD, "tgt_mask": future}
        return self.head(self.transformer(self.embedding(source), self.embedding(target), **masks))


def contrastive_loss(model, batch):
    """Each text must find its own second pass, which differs by dropout, among those of the whole batch."""
    first, second = (F.normalize(model(**batch).last_hidden_state[:, 0], dim=-1) for _ in range(2))
    return F.cross_entropy(20 * first @ second.T, torch.arange(len(first), device=first.device))


decoder = partial(entry, family="decoder", task="CausalLM", batch=next_tokens)
experts = partial(decoder, family="mixture of experts")
state_space = partial(decoder, family="state space")
encoder = partial(entry, family="encoder", task="MaskedLM", batch=masked_tokens)
seq2seq = partial(entry, family="encoder-decoder", task="Seq2SeqLM", batch=translations)
vision = partial(entry, family="vision", task="ImageClassification", batch=labelled_images)
speech = partial(entry, family="speech", task="CTC", batch=waveforms, lr=1e-4)
detection = partial(entry, family="detection", task="ObjectDetection", batch=boxed_images, needs=("scipy",), lr=1e-3)

LARGE_IMAGES = partial(labelled_images, 64)
STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [2, 2, 2, 2]}
# ResNet-50's proportions, where the first stage is four times as wide as the stem.
BOTTLENECKS = {"embedding_size": 8, "hidden_sizes": [32, 64, 64, 64], "depths": [3, 4, 2, 2]}
WAVE = {"conv_dim": (16, 16, 16), "conv_kernel": (10, 3, 3), "conv_stride": (5, 2, 2), "num_conv_pos_embeddings": 16}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
ROUTED = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}

ENTRIES = [
    decoder("gpt2"),
    decoder("llama"),
    decoder("mistral", sliding_window=16),
    decoder("qwen3"),
    decoder("gemma2", sliding_window=16),
    decoder("gemma3_text", sliding_window=16),
    decoder("phi3"),
    decoder("gpt_neox"),
    decoder("gptj", rotary_dim=8),
    decoder("opt"),
    decoder("bloom"),
    decoder("falcon"),
    decoder("cohere"),
    experts("mixtral", output_router_logits=True),
    experts("qwen2_moe"),
    experts("deepseek_v3", head_dim=8, num_key_value_heads=HEADS, **LATENT, **ROUTED),
    experts("gpt_oss", sliding_window=16),
    experts("switch_transformers", task="Seq2SeqLM", batch=translations, expert_capacity=16),
    state_space("mamba", state_size=4),
    state_space("mamba2", state_size=4, num_heads=4, n_groups=1, chunk_size=16),
    state_space("jamba", mamba_d_state=4, attn_layer_period=3, attn_layer_offset=1, use_mamba_kernels=False),
    encoder("bert"),
    encoder("roberta", task="SequenceClassification", batch=labelled_texts),
    encoder("distilbert", task="QuestionAnswering", batch=answer_spans, num_labels=2),
    encoder("electra", task="TokenClassification", batch=tagged_tokens),
    encoder("albert"),
    encoder("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    encoder("modernbert", local_attention=16, cls_token_id=1, sep_token_id=2),
    encoder("longformer", attention_window=8),
    encoder("xlnet", task="SequenceClassification", batch=labelled_texts),
    Architecture("mpnet-contrastive", "encoder", partial(hugging_face, "mpnet", None), text, loss=contrastive_loss),
    seq2seq("t5"),
    seq2seq("bart"),
    seq2seq("pegasus"),
    seq2seq("m2m_100"),
    vision("vit"),
    vision("beit", use_relative_position_bias=True),
    vision("dinov2"),
    vision("swin", patch_size=2, embed_dim=16, depths=[2, 4], num_heads=[2, 2], window_size=4),
    vision("convnext", batch=LARGE_IMAGES, **STAGES),
    vision("resnet", batch=LARGE_IMAGES, lr=1e-3, **BOTTLENECKS),
    vision("mobilenet_v2", batch=LARGE_IMAGES, lr=1e-4, depth_multiplier=0.25, finegrained_output=False),
    vision(
        "vit_mae",
        task="PreTraining",
        batch=images,
        decoder_hidden_size=WIDTH,
        decoder_num_hidden_layers=4,
        decoder_num_attention_heads=HEADS,
        decoder_intermediate_size=2 * WIDTH,
    ),
    vision(
        "segformer",
        task="SemanticSegmentation",
        batch=segmented_images,
        decoder_hidden_size=16,
        num_attention_heads=[1, 1, 2, 2],
        **STAGES,
    ),
    entry(
        "clip",
        "vision and text",
        None,
        captioned_images,
        text_config=partial(small, "clip_text_model"),
        vision_config=partial(small, "clip_vision_model"),
    ),
    speech("wav2vec2", **WAVE),
    speech("wavlm", **WAVE),
    speech("whisper", task="SpeechSeq2Seq", batch=spectrograms, lr=0.01, num_mel_bins=16, max_source_positions=LENGTH),
    speech(
        "audio-spectrogram-transformer",
        task="AudioClassification",
        batch=labelled_spectrograms,
        lr=0.01,
        max_length=64,
        num_mel_bins=32,
        time_stride=6,
        frequency_stride=6,
    ),
    detection("yolos", image_size=[PIXELS, PIXELS], num_detection_tokens=8),
    # The frozen backbone's forward pass saves nothing, and its temporaries alone are over half of the plain peak.
    replace(
        detection(
            "detr",
            batch=partial(boxed_images, 96),
            num_queries=16,
            backbone_config=partial(small, "resnet", out_features=["stage3"], **BOTTLENECKS),
        ),
        share=0.8,
    ),
    adapted("lora-llama", "llama", "CausalLM", next_tokens, "LoraConfig", task_type="CAUSAL_LM", lora_dropout=0.05),
    adapted(
        "dora-bert", "bert", "SequenceClassification", labelled_texts, "LoraConfig", task_type="SEQ_CLS", use_dora=True
    ),
    adapted("ia3-t5", "t5", "Seq2SeqLM", translations, "IA3Config", task_type="SEQ_2_SEQ_LM"),
    adapted(
        "prompt-gpt2",
        "gpt2",
        "CausalLM",
        next_tokens,
        "PromptTuningConfig",
        task_type="CAUSAL_LM",
        num_virtual_tokens=8,
    ),
    adapted(
        "prefix-llama",
        "llama",
        "CausalLM",
        next_tokens,
        "PrefixTuningConfig",
        task_type="CAUSAL_LM",
        num_virtual_tokens=8,
    ),
    # The stem's backward pass alone is over half of the plain peak, and BatchNorm rules pieces out.
    replace(from_timm("resnet18", lr=1e-3, channels=(64, 64, 64, 64)), share=0.75),
    from_timm("resnet50", lr=1e-3, channels=(64, 32, 32, 32), layers=(3, 2, 1, 1)),
    from_timm("test_efficientnet", lr=1e-3, drop_path_rate=0.1),
    from_timm("densenet121", lr=1e-3, growth_rate=8, block_config=(4, 4, 4)),
    from_timm("convnext_atto", dims=(8, 16, 16, 32), drop_path_rate=0.1),
    from_timm("vit_tiny_patch16_224", img_size=64, patch_size=8, embed_dim=WIDTH, depth=DEPTH, num_heads=HEADS),
    from_timm(
        "swin_tiny_patch4_window7_224", img_size=64, embed_dim=16, depths=(2, 4), num_heads=(2, 2), window_size=4
    ),
    Architecture("nn.LSTM", "torch.nn", Recurrent, token_pairs, needs=(), lr=0.1),
    Architecture("nn.Transformer", "torch.nn", Translator, source_and_target, needs=()),
]
ARCHITECTURES = {architecture.name: architecture for architecture in ENTRIES}
