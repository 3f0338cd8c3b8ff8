"""Samples for the builders' loaders, and their way into batches."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lean_trainer._recipes.errors import BadArgument

_IGNORED = -100
#: A tokenizer takes many times the memory of its text, so a long one is cut, after a word and before a line's end.
_PIECE, _BREAK, _PIECES_AT_ONCE = 100_000, re.compile(r"(?<=\S)\n"), 64


def share(count: int, fraction: float | None) -> int:
    """How many to hold out. One always stays."""
    if fraction is None:
        return 0
    if not 0 <= fraction < 1:
        raise BadArgument(f"{fraction} is no fraction below 1. Write one such as 0.1, or a path.", "validation")
    return min(math.ceil(round(fraction * count, 6)), count - 1)


def held_out(samples: Sequence[tuple[Any, int]], fraction: float | None) -> tuple[list[Any], list[Any]]:
    """For training and for validation. Each class gives its share, the same in every run and on every rank."""
    classes: dict[int, list[int]] = {}
    for index, (_, label) in enumerate(samples):
        classes.setdefault(label, []).append(index)
    dice = random.Random(0)
    held = {index for members in classes.values() for index in dice.sample(members, share(len(members), fraction))}
    return [s for index, s in enumerate(samples) if index not in held], [samples[index] for index in sorted(held)]


def loaders(
    train: Any, validation: Any, batch_size: int, collate: Any, *, validation_collate: Any = None, workers: int = 0
) -> dict[str, Any]:
    options: dict[str, Any] = {"batch_size": batch_size, "num_workers": workers}
    found = {"train": DataLoader(train, shuffle=True, collate_fn=collate, **options)}
    if len(validation):
        found["validation"] = DataLoader(validation, collate_fn=validation_collate or collate, **options)
    return found


def _pieces(text: str) -> Iterator[tuple[str, bool, bool]]:
    """Each with whether it is the first, and the last."""
    start = 0
    while cut := _BREAK.search(text, start + _PIECE):
        yield text[start : cut.start()], start == 0, False
        start = cut.start()
    yield text[start:], start == 0, True


def tokens_of(documents: Sequence[str], tokenizer: Any) -> Tensor:
    """All in a row, each between the marks that the tokenizer has for a document's start and end."""
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    start = [bos] if bos is not None and tokenizer("a")["input_ids"][:1] == [bos] else []
    end = [] if eos is None else [eos]
    pieces, parts = [piece for document in documents for piece in _pieces(document)], []
    for index in range(0, len(pieces), _PIECES_AT_ONCE):
        some = pieces[index : index + _PIECES_AT_ONCE]
        encoded = tokenizer([text for text, _, _ in some], add_special_tokens=False, verbose=False)["input_ids"]
        rows = (start * first + ids + end * last for ids, (_, first, last) in zip(encoded, some, strict=True))
        parts.append(torch.tensor([token for row in rows for token in row], dtype=torch.int32))
    return torch.cat(parts)


class Windows(Dataset[dict[str, Tensor]]):
    """The last is filled up, with labels that do not count. A causal model never looks at what comes after."""

    def __init__(self, tokens: Tensor, length: int) -> None:
        self.tokens, self.length = tokens, min(length, len(tokens))

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / self.length) if self.length else 0  # A lone token predicts nothing.

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        ids = self.tokens[range(len(self))[index] * self.length :][: self.length].long()
        gap = self.length - len(ids)
        return {
            "input_ids": torch.cat([ids, ids[-1:].expand(gap)]),
            "labels": torch.cat([ids, ids.new_full((gap,), _IGNORED)]),
        }


@dataclass
class TextBatches:
    tokenizer: Any
    length: int

    def __call__(self, samples: Sequence[tuple[str, int]]) -> dict[str, Any]:
        texts, labels = zip(*samples, strict=True)
        inputs = self.tokenizer(list(texts), padding=True, truncation=True, max_length=self.length, return_tensors="pt")
        return {**inputs, "labels": torch.tensor(labels)}
