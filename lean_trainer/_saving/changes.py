"""Tells what a run has changed in the model from the frozen rest, of which a fingerprint is enough."""

import operator
import zlib
from collections.abc import Container, Iterator, Mapping

import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._job import Job
from lean_trainer._memory.storages import is_ordinary, storages_of
from lean_trainer._optim import values
from lean_trainer._optim.groups import parameters_of

#: Smaller buffers are stored in any case, since they may have been drawn at random.
_SMALL_BUFFER = 1 << 14
_SAMPLES = 1024


def parameters_by_name(job: Job) -> dict[str, Tensor]:
    named: dict[Tensor, str] = {}
    for prefix, root in zip(("", "<loss>"), job.roots, strict=False):
        named = {parameter: name for name, parameter in root.named_parameters(prefix)} | named
    outside = [p for optimizer in job.optimizers()[:1] for p in parameters_of(optimizer) if p not in named]
    return {name: p for p, name in named.items()} | {f"<optimizer>.{at}": p for at, p in enumerate(outside)}


def trainable_by_name(job: Job) -> dict[str, Tensor]:
    trainable = set(job.trainable())
    return {name: parameter for name, parameter in parameters_by_name(job).items() if parameter in trainable}


def trained_guests(job: Job) -> dict[str, nn.Module]:
    outside = {p for optimizer in job.optimizers()[:1] for p in parameters_of(optimizer)} - set(job.model.parameters())
    return {f"<{name}>": guest for name, guest in job.guests.candidates().items() if outside & set(guest.parameters())}


def buffers_by_name(job: Job) -> dict[str, Tensor]:
    owners = dict(zip(("", "<loss>"), job.roots, strict=False)) | trained_guests(job)
    named: dict[Tensor, str] = {}
    for prefix, owner in owners.items():
        named = {buffer: name for name, buffer in owner.named_buffers(prefix)} | named
    return {name: buffer for buffer, name in named.items() if buffer.layout is torch.strided}


def small_buffers(job: Job) -> dict[str, Tensor]:
    return {name: b for name, b in buffers_by_name(job).items() if b.numel() <= _SMALL_BUFFER and is_ordinary(b)}


def persistent_buffers(job: Job) -> set[Tensor]:
    owners = (*job.roots, *trained_guests(job).values())
    return _torch.persistent_buffers(module for owner in owners for module in owner.modules())


def fingerprint(job: Job, tensor: Tensor) -> int:
    """The same on every device and in every format that a plan may keep the tensor in."""
    total, sampled, position = 0, 0, 0
    stride = tensor.numel() // _SAMPLES | 1
    for words in _words(job, tensor):
        total += int(words.sum(dtype=torch.int32))  # It wraps around, whatever the order.
        sampled = zlib.crc32(words[-position % stride :: stride].cpu().contiguous().numpy().tobytes(), sampled)
        position += len(words)
    return total % 2**32 << 32 | sampled


def _words(job: Job, tensor: Tensor) -> Iterator[Tensor]:
    if not is_ordinary(tensor):
        for storage in storages_of(tensor):
            raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            yield from (raw[rows].reshape(-1) for rows in values.slices(raw, raw.device))
        return
    for part in values.parts(job.weights, tensor) if tensor.numel() else ():
        flat = (part + 0 if part.dtype is torch.float32 else part).contiguous()  # A negative zero may lose its sign.
        yield flat.as_strided((flat.numel(),), (1,)).view(torch.uint8 if flat.element_size() < 4 else torch.int32)


class Changes:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._known: list[Tensor] = []
        self._trainable: dict[str, Tensor] = {}
        #: The fingerprints of what did not train, from before the first step.
        self.frozen: dict[str, int] | None = None
        self.first_buffers: list[str] = []

    def trainable(self) -> dict[str, Tensor]:
        """The same object for as long as the same parameters train."""
        now = self._job.trainable()
        if len(now) != len(self._known) or not all(map(operator.is_, now, self._known)):
            self._known, self._trainable = now, trainable_by_name(self._job)
        return self._trainable

    def begin(self, known: Mapping[str, int] | None = None, moved: Container[str] = ()) -> None:
        """A checkpoint knows some fingerprints, and what has `moved`."""
        if self.frozen is None:
            job = self._job
            moving = job.trained | set(job.trainable())
            rest = {name: p for name, p in parameters_by_name(job).items() if p not in moving}
            buffers, persistent = buffers_by_name(job), persistent_buffers(job)
            self.first_buffers = [
                name for name, buffer in buffers.items() if buffer in persistent and name not in moved
            ]
            rest |= buffers
            self.frozen = {n: (known or {}).get(n) or fingerprint(job, t) for n, t in rest.items() if n not in moved}

    def moved(self) -> dict[str, Tensor]:
        """Whatever trains, or has been written to by a hook or a forward pass."""
        self.begin()
        assert self.frozen is not None
        job, found = self._job, {}
        for name, tensor in (parameters_by_name(job) | buffers_by_name(job)).items():
            watched = name in self.frozen and is_ordinary(tensor)
            if watched and (tensor in job.trained or fingerprint(job, tensor) != self.frozen[name]):
                del self.frozen[name]
            if name not in self.frozen and (is_ordinary(tensor) or tensor.requires_grad):
                found[name] = tensor
        return found
