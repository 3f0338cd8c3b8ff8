"""Text classifiers with the head that transformers' pipeline runs, or with one on the mean over tokens."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lean_trainer._recipes import pretrained
from lean_trainer._recipes.errors import BadArgument, suggestion
from lean_trainer._saving.folder import WEIGHTS

Head = Literal["auto", "mean"]
#: The options of `from_pretrained` that say where a model is.
_LOCATING = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")
_OUTWEIGH, _SAMPLED_ROWS = 30, 1024


def text_classifier(
    name: str, classes: Sequence[str] | int | None, head: Head, options: Mapping[str, Any]
) -> nn.Module:
    if head not in (heads := ("auto", "mean")):
        raise BadArgument(f"Unknown head {head!r}. {suggestion(head, heads)}", "head")
    settings = pretrained.head_for(classes) | dict(options)
    source = {key: value for key, value in options.items() if key in _LOCATING}
    config, tokenizer = options.get("config") or pretrained.load("AutoConfig", name, "name", "text", **source), None
    with suppress(BadArgument):  # A model may stand alone.
        tokenizer = pretrained.load_tokenizer(name)
    if head == "mean" or _needs_mean(config, tokenizer, settings.get("id2label")):
        return pretrained.MeanOverTokens(
            pretrained.load("AutoModelForTokenClassification", name, "name", "text", **settings)
        )
    is_new = not _was_saved_as(config, "ForSequenceClassification") and "config" not in options
    if pooling := _reads_end_token(config) and is_new and "num_decoder_layers" not in options:
        settings = {"num_decoder_layers": 1, "is_encoder_decoder": True} | settings
    model: nn.Module = pretrained.load("AutoModelForSequenceClassification", name, "name", "text", **settings)
    if "pad_token_id" not in options:
        pad_like(model, tokenizer)
    if pooling:
        _start_as_mean(model)
    return LastEndToken(model) if _reads_end_token(config) else model


def _was_saved_as(config: Any, kind: str) -> bool:
    return any(name.endswith(kind) for name in config.architectures or ())


def _reads_end_token(config: Any) -> bool:
    """T5's family has a depth of its own for the decoder, and classifies by the decoder's state at a text's end."""
    return hasattr(config, "num_decoder_layers") and hasattr(config, "relative_attention_num_buckets")


def _needs_mean(config: Any, tokenizer: Any, labels: dict[int, str] | None) -> bool:
    if _was_saved_as(config, "ForTokenClassification") and labels in (None, config.id2label):
        return True  # Its head has been trained for these classes.
    transformers = pretrained.extra("transformers", "text")
    own_code = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    if not own_code and type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        obstacle = f"transformers has no sequence classifier for {config.model_type}"
    elif _reads_end_token(config) and tokenizer and config.eos_token_id not in tokenizer("a")["input_ids"]:
        obstacle = "the tokenizer adds no end token, which the model's sequence classifier needs"
    else:
        return False
    warnings.warn(f"The head is on the mean over tokens, and no pipeline can run it: {obstacle}.", stacklevel=4)
    return True


@torch.no_grad()
def _start_as_mean(model: Any) -> None:
    """Sets the one layer of a T5's decoder to pass on the mean of the encoder's states. Training goes on from there.

    With its pretrained weights, which were meant to have more layers after them, it learns far more slowly.
    """
    body = model.transformer
    own, cross, dense = body.decoder.block[0].layer
    attention, head = cross.EncDecAttention, model.classification_head
    if not attention.v.weight.is_floating_point():  # It has been quantized.
        return
    for layer in (own.SelfAttention.o, attention.q, dense.DenseReluDense.wo):
        layer.weight.zero_()
    head.out_proj.weight.mul_(0.01)  # The classes start out about equally likely.
    projection = nn.init.orthogonal_(torch.empty(attention.v.weight.shape))
    # The mean is added to a token's embedding, and has to outweigh it.
    weights = body.shared.weight[:_SAMPLED_ROWS], body.encoder.final_layer_norm.weight
    embedding, states = (float(weight.float().abs().mean()) for weight in weights)
    attention.v.weight.copy_(projection)
    attention.o.weight.copy_(projection.T * (_OUTWEIGH * embedding / states))
    body.decoder.final_layer_norm.weight.fill_(1)


def pad_like(model: Any, tokenizer: Any) -> None:
    """A decoder finds a text's last token by the padding's id. `table_data` pads with the end token if it must."""
    config = model.config.get_text_config()
    # An encoder keeps the id that it was built with, since its positions may count from there.
    if not isinstance(model, pretrained.MeanOverTokens) and (
        hasattr(model, "score") or getattr(config, "pad_token_id", None) is None
    ):
        ids = [getattr(owner, f"{kind}_token_id", None) for owner in (tokenizer, config) for kind in ("pad", "eos")]
        config.pad_token_id = next((each for each in ids if isinstance(each, int)), None)


def has_mean_head(checkpoints: Path) -> bool:
    """Whether that checkpoint, or the newest in that folder, is of a `MeanOverTokens`."""
    for path in (checkpoints / WEIGHTS, *sorted(checkpoints.glob(f"step-*/{WEIGHTS}"), reverse=True)):
        with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
            return any(name.startswith("tagger.") for name in file.keys())  # noqa: SIM118
    return False


class LastEndToken(nn.Module):
    """Runs a sequence classifier of T5's family with the same result, on any batch.

    Its own forward refuses a batch in which one text has "</s>" in it, and waits for the device to check that.
    """

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.classifier, self.config = classifier, classifier.config
        if getattr(self.config, "decoder_start_token_id", None) is None:  # An encoder that was saved alone has none.
            self.config.decoder_start_token_id = self.config.pad_token_id
        self.train(classifier.training)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **unused: Any
    ) -> Any:
        start = torch.full_like(input_ids[:, :1], self.config.decoder_start_token_id)
        states = self.classifier.transformer(
            input_ids, attention_mask, decoder_input_ids=torch.cat([start, input_ids[:, :-1]], 1), use_cache=False
        )[0]
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        in_text = 1 if attention_mask is None else attention_mask
        ends = (places * in_text * (input_ids == self.config.eos_token_id)).amax(1)
        last = states.gather(1, ends[:, None, None].expand(-1, 1, states.shape[2])).squeeze(1)
        return pretrained.classified(self.classifier.classification_head(last).float(), labels)

    def save_pretrained(self, folder: str) -> None:
        self.classifier.save_pretrained(folder)
