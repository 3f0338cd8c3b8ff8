"""Models and processors of transformers, which is an extra."""

import contextlib
import importlib
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lean_trainer._recipes.errors import BadArgument, install_hint, missing


def extra(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise BadArgument(f"This needs {package}, which is not installed. {install_hint(package, name)}") from None


def load(kind: str, name: str, argument: str, needs: str, **options: Any) -> Any:
    """`kind` is one of transformers' auto classes, and `argument` is the builder's word for `name`."""
    transformers = extra("transformers", needs)
    if kind == "AutoImageProcessor":  # At its top level, 5.17 asks for torchvision although Pillow would do.
        transformers = extra("transformers.models.auto.image_processing_auto", needs)
    source = os.path.expanduser(name)
    if not os.path.isdir(source) and (os.path.isabs(source) or source.startswith(".") or source.count("/") > 1):
        raise BadArgument(missing(Path(source), "folder"), argument)
    try:
        return getattr(transformers, kind).from_pretrained(source, **options)
    except (OSError, ValueError) as error:
        cause = textwrap.shorten(str(error), 300, placeholder=" ...")
        remedy = "Name a fitting model on the Hugging Face Hub, or a folder that save_pretrained wrote."
        raise BadArgument(f"{kind} cannot load {name!r}: {cause} {remedy}", argument) from error


def load_tokenizer(name: str) -> Any:
    tokenizer = load("AutoTokenizer", name, "tokenizer", "text")
    if len(tokenizer) < len(tokenizer.all_special_ids) + 2:  # transformers makes a blank one where there are no files.
        raise BadArgument(f"{name!r} has no tokenizer. Name one in data.tokenizer.", "tokenizer")
    return tokenizer


def most_tokens(tokenizer: Any) -> int:
    """Many tokenizers state no limit, although the model beside them has only so many positions."""
    positions = None
    with contextlib.suppress(BadArgument):  # A tokenizer may stand alone.
        config = load("AutoConfig", tokenizer.name_or_path, "tokenizer", "text", trust_remote_code=False)
        positions = getattr(config, "max_position_embeddings", None)
    most = int(tokenizer.model_max_length)
    return min(most, positions) if isinstance(positions, int) and positions > 0 else most


def head_for(classes: Sequence[str] | int | None) -> dict[str, Any]:
    if classes is None:
        return {}
    names = [str(name) for name in (range(classes) if isinstance(classes, int) else classes)]
    if len(names) < 2:
        raise BadArgument(f"A classifier needs two classes or more, and has {len(names)}. Add some.", "classes")
    numbers = {name: index for index, name in enumerate(names)}
    return {
        "id2label": dict(enumerate(names)),
        "label2id": numbers,
        "problem_type": "single_label_classification",  # The model may come from a regression, or from several labels.
        "ignore_mismatched_sizes": True,
    }


def classified(logits: Tensor, labels: Tensor | None) -> Any:
    loss = None if labels is None else F.cross_entropy(logits, labels)
    return extra("transformers.modeling_outputs", "text").SequenceClassifierOutput(loss=loss, logits=logits)


class MeanOverTokens(nn.Module):
    """Classifies a text by the mean of its tokens' logits, which is a linear head on their mean state."""

    def __init__(self, tagger: Any) -> None:
        super().__init__()
        self.tagger, self.config = tagger, tagger.config
        self.train(tagger.training)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **inputs: Any
    ) -> Any:
        logits = self.tagger(input_ids=input_ids, attention_mask=attention_mask, **inputs).logits.float()
        mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).unsqueeze(-1)
        return classified((logits * mask).sum(1) / mask.sum(1).clamp(min=1), labels)

    def save_pretrained(self, folder: str) -> None:
        self.tagger.save_pretrained(folder)
