"""The model's share of a checkpoint: what a run has changed, fingerprints of the frozen rest, and the modes."""

import operator
import zlib
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer._core import _torch
from lean_trainer._core.encoding.tensor_file import Source, Tensors
from lean_trainer._core.memory.storages import is_ordinary, storages_of
from lean_trainer._core.optimizers import parameters_of
from lean_trainer._core.tensors import full_dtype, slices
from lean_trainer._optim import values
from lean_trainer._optim.weights import Weights
from lean_trainer._step.job import Job

#: Smaller buffers are stored in any case, since they may have been drawn at random.
_SMALL_BUFFER = 1 << 14
_SAMPLES, _ROOT_PREFIXES = 1024, ("", "<loss>")


def _optimized(job: Job) -> list[Tensor]:
    return [parameter for optimizer in job.optim.built()[:1] for parameter in parameters_of(optimizer)]


def parameters_by_name(job: Job) -> dict[str, Tensor]:
    named: dict[Tensor, str] = {}
    for prefix, root in zip(_ROOT_PREFIXES, job.state.roots, strict=False):
        named = {parameter: name for name, parameter in root.named_parameters(prefix)} | named
    outside = [parameter for parameter in _optimized(job) if parameter not in named]
    return {name: p for p, name in named.items()} | {f"<optimizer>.{at}": p for at, p in enumerate(outside)}


def _buffer_owners(job: Job) -> dict[str, nn.Module]:
    """The roots, and the auxiliary modules that train, by the prefixes of their buffers' names."""
    outside, auxiliary = set(_optimized(job)) - set(job.model.parameters()), job.state.auxiliary.candidates()
    trained = {f"<{name}>": module for name, module in auxiliary.items() if outside & set(module.parameters())}
    return dict(zip(_ROOT_PREFIXES, job.state.roots, strict=False)) | trained


def buffers_by_name(job: Job) -> dict[str, Tensor]:
    named: dict[Tensor, str] = {}
    for prefix, owner in _buffer_owners(job).items():
        named = {buffer: name for name, buffer in owner.named_buffers(prefix)} | named
    return {name: buffer for buffer, name in named.items() if buffer.layout is torch.strided}


def small_buffers(job: Job) -> dict[str, Tensor]:
    return {name: b for name, b in buffers_by_name(job).items() if b.numel() <= _SMALL_BUFFER and is_ordinary(b)}


def _persistent_names(job: Job) -> list[str]:
    owners = (*job.state.roots, *_buffer_owners(job).values())
    persistent = _torch.persistent_buffers(module for owner in owners for module in owner.modules())
    return [name for name, buffer in buffers_by_name(job).items() if buffer in persistent]


def _with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    return {n: m for n, m in model.named_modules() if type(m).get_extra_state is not nn.Module.get_extra_state}


def fingerprint(weights: Weights, tensor: Tensor) -> int:
    """The same on every device and in every format that a plan may keep the tensor in."""
    total, sampled, position = 0, 0, 0
    stride = weights.shards.shape_of(tensor).numel() // _SAMPLES | 1
    for words in _words(weights, tensor):
        total += int(words.sum(dtype=torch.int32))  # It wraps around, whatever the order.
        sampled = zlib.crc32(words[-position % stride :: stride].cpu().contiguous().numpy().tobytes(), sampled)
        position += len(words)
    return total % 2**32 << 32 | sampled


def _words(weights: Weights, tensor: Tensor) -> Iterator[Tensor]:
    if not is_ordinary(tensor):
        for storage in storages_of(tensor):
            raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            yield from (raw[rows].reshape(-1) for rows in slices(raw, raw.device))
        return
    for part in values.parts(weights, tensor) if tensor.numel() else ():
        flat = (part + 0 if part.dtype is torch.float32 else part).contiguous()  # A negative zero may lose its sign.
        yield flat.as_strided((flat.numel(),), (1,)).view(torch.uint8 if flat.element_size() < 4 else torch.int32)


class Changes:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._known, self._trainable, self._first_buffers = list[Tensor](), dict[str, Tensor](), list[str]()
        #: The fingerprints of what did not train, from before the first step.
        self._frozen: dict[str, int] | None = None

    def trainable(self) -> dict[str, Tensor]:
        """The same object for as long as the same parameters train."""
        now = self._job.optim.trainable()
        if len(now) != len(self._known) or not all(map(operator.is_, now, self._known)):
            self._known, chosen = now, set(now)
            self._trainable = {name: p for name, p in parameters_by_name(self._job).items() if p in chosen}
        return self._trainable

    def begin(self, known: Mapping[str, int] | None = None, moved: Container[str] = ()) -> dict[str, int]:
        """Takes the fingerprints, once. A checkpoint knows some of them, and what has `moved`."""
        if self._frozen is None:
            job, known = self._job, known or {}
            moving = job.optim.trained | set(job.optim.trainable())
            rest = {name: p for name, p in parameters_by_name(job).items() if p not in moving} | buffers_by_name(job)
            self._first_buffers = [name for name in _persistent_names(job) if name not in moved]
            self._frozen = {n: known.get(n) or fingerprint(job.weights, t) for n, t in rest.items() if n not in moved}
        return self._frozen

    def moved(self) -> dict[str, Tensor]:
        """Whatever trains, or has been written to by a hook or a forward pass."""
        job, frozen = self._job, self.begin()
        tensors = parameters_by_name(job) | buffers_by_name(job)
        for name, tensor in tensors.items():
            watched = name in frozen and is_ordinary(tensor)
            if watched and (tensor in job.optim.trained or fingerprint(job.weights, tensor) != frozen[name]):
                del frozen[name]
        return {name: t for name, t in tensors.items() if name not in frozen and (is_ordinary(t) or t.requires_grad)}

    def capture(self) -> tuple[dict[str, Any], dict[str, Source]]:
        def source(tensor: Tensor) -> Source:
            return Source(
                full_dtype(tensor.dtype),
                tuple(job.weights.shards.shape_of(tensor)),
                lambda: values.parts(job.weights, tensor),
            )

        job, parameters = self._job, parameters_by_name(self._job)
        sources = {name: source(tensor) for name, tensor in self.moved().items()}
        small = {name: buffer for name, buffer in small_buffers(job).items() if name not in sources}
        checked = {*parameters, *_persistent_names(job)} - small.keys()
        record = {
            "buffers": self._first_buffers,
            "small": small,
            "shapes": {name: list(job.weights.shards.shape_of(parameter)) for name, parameter in parameters.items()},
            "stored": {name: (found.dtype, list(found.shape)) for name, found in sources.items()},
            "fingerprints": {name: mark for name, mark in self.begin().items() if name in checked},
            "trainable": [name for name, parameter in parameters.items() if parameter.requires_grad],
            "in_eval_mode": [name for name, module in job.model.named_modules() if not module.training],
            "extra": {name: module.get_extra_state() for name, module in _with_extra_state(job.model).items()},
        }
        return record, sources

    def restore(self, record: dict[str, Any], file: Tensors) -> None:
        def set_buffer(name: str, value: Tensor) -> None:
            job.weights.arrived_dtype(buffers[name])  # It gets that back at the end, and loses no bit before.
            buffers[name].data = value.to(buffers[name].device)

        job = self._job
        parameters, buffers, modules = parameters_by_name(job), buffers_by_name(job), dict(job.model.named_modules())
        for name in record["small"].keys() & buffers.keys():
            set_buffer(name, record["small"][name])
        for name, (dtype, shape) in record["stored"].items():
            if (parameter := parameters.get(name)) is not None and parameter in job.weights.shards.shapes:
                own = job.weights.shards.own_rows(shape)
                if own.stop > own.start:
                    values.write(
                        job.weights, parameter, slice(own.stop - own.start), file.read(name, dtype, shape, own)
                    )
            elif parameter is not None:
                for rows in slices(parameter):
                    size = parameter.data[rows].shape
                    values.write(job.weights, parameter, rows, file.read(name, dtype, shape, rows).reshape(size))
            elif name in buffers:
                set_buffer(name, file.read(name, dtype, shape))
            elif (owner := modules.get(name.rpartition(".")[0])) is not None:  # One that a forward pass has made.
                _torch.set_buffer(owner, name.rpartition(".")[2], file.read(name, dtype, shape))
        trainable, in_eval_mode = set(record["trainable"]), set(record["in_eval_mode"])
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in trainable)
        for name, module in modules.items():
            module.training = name not in in_eval_mode
        for name, module in _with_extra_state(job.model).items():
            if name in record["extra"]:
                module.set_extra_state(record["extra"][name])
        job.optim.trained.update(parameters[name] for name in record["stored"] if name in parameters)
        self._frozen = None
        self.begin(known=record["fingerprints"], moved=record["stored"])


def shape_lazy_layers(model: nn.Module, record: dict[str, Any]) -> None:
    shapes = record["shapes"] | {name: shape for name, (_, shape) in record["stored"].items()}
    shapes |= {name: buffer.shape for name, buffer in record["small"].items()}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) and name in shapes:
            tensor.materialize(tuple(shapes[name]))


def model_mismatch(job: Job, record: dict[str, Any]) -> str:
    """How the model differs from the one that was saved, if it does."""
    parameters, shapes = parameters_by_name(job), record["shapes"]
    for name in (name for name in shapes if name not in parameters):
        return f"it has {name}, which this model lacks"
    for name, parameter in parameters.items():
        if name not in shapes:
            return f"it lacks this model's {name}"
        own = "none yet" if nn.parameter.is_lazy(parameter) else tuple(job.weights.shards.shape_of(parameter))
        if own != tuple(shapes[name]):
            return f"its {name} has the shape {tuple(shapes[name])}, and this model's has {own}"
    tensors = parameters | buffers_by_name(job)
    for name in (name for name in record["buffers"] if name not in tensors):
        return f"it has the buffer {name}, which this model lacks"
    for name, mark in record["fingerprints"].items():
        if name not in tensors or fingerprint(job.weights, tensors[name]) != mark:
            return f"its frozen {name} had other values, and a checkpoint holds only a fingerprint of what is frozen"
    return ""
