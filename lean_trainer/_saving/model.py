"""The model's share of a checkpoint: what has changed, fingerprints of the rest, and modes."""

from typing import Any

from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._encoding.tensor_file import Source, TensorFile
from lean_trainer._job import Job
from lean_trainer._optim import values
from lean_trainer._optim.masters import full_dtype
from lean_trainer._saving.changes import (
    Changes,
    buffers_by_name,
    fingerprint,
    parameters_by_name,
    persistent_buffers,
    small_buffers,
)


def _with_extra_state(job: Job) -> dict[str, nn.Module]:
    return {n: m for n, m in job.model.named_modules() if type(m).get_extra_state is not nn.Module.get_extra_state}


def capture(job: Job, changes: Changes) -> tuple[dict[str, Any], dict[str, Source]]:
    def source(tensor: Tensor) -> Source:
        return Source(full_dtype(tensor.dtype), tuple(tensor.shape), lambda: values.parts(job.weights, tensor))

    sources = {name: source(tensor) for name, tensor in changes.moved().items()}
    parameters, persistent = parameters_by_name(job), persistent_buffers(job)
    checked = parameters.keys() | {name for name, buffer in buffers_by_name(job).items() if buffer in persistent}
    small = {name: buffer for name, buffer in small_buffers(job).items() if name not in sources}
    record = {
        "buffers": changes.first_buffers,
        "small": small,
        "shapes": {name: list(parameter.shape) for name, parameter in parameters.items()},
        "stored": {name: (found.dtype, list(found.shape)) for name, found in sources.items()},
        "fingerprints": {
            name: mark for name, mark in (changes.frozen or {}).items() if name in checked and name not in small
        },
        "trainable": [name for name, parameter in parameters.items() if parameter.requires_grad],
        "in_eval_mode": [name for name, module in job.model.named_modules() if not module.training],
        "extra": {name: module.get_extra_state() for name, module in _with_extra_state(job).items()},
    }
    return record, sources


def shape_lazy_layers(job: Job, record: dict[str, Any]) -> None:
    shapes = record["shapes"] | {name: shape for name, (_, shape) in record["stored"].items()}
    shapes |= {name: buffer.shape for name, buffer in record["small"].items()}
    for name, tensor in (*job.model.named_parameters(), *job.model.named_buffers()):
        if nn.parameter.is_lazy(tensor) and name in shapes:
            tensor.materialize(tuple(shapes[name]))


def mismatch(job: Job, record: dict[str, Any]) -> str:
    """How the model differs from the one that was saved, if it does."""
    parameters, shapes = parameters_by_name(job), record["shapes"]
    for name in (name for name in shapes if name not in parameters):
        return f"it has {name}, which this model lacks"
    for name, parameter in parameters.items():
        if name not in shapes:
            return f"it lacks this model's {name}"
        if nn.parameter.is_lazy(parameter) or list(parameter.shape) != shapes[name]:
            own = "none yet" if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
            return f"its {name} has the shape {tuple(shapes[name])}, and this model's has {own}"
    tensors = parameters | buffers_by_name(job)
    for name in (name for name in record["buffers"] if name not in tensors):
        return f"it has the buffer {name}, which this model lacks"
    for name, mark in record["fingerprints"].items():
        if name not in tensors or fingerprint(job, tensors[name]) != mark:
            return f"its frozen {name} had other values, and a checkpoint holds only a fingerprint of what is frozen"
    return ""


def restore(job: Job, changes: Changes, record: dict[str, Any], file: TensorFile) -> None:
    parameters, modules = parameters_by_name(job), dict(job.model.named_modules())
    buffers = buffers_by_name(job)

    def refill(buffer: Tensor, value: Tensor) -> None:
        job.weights.arrived_dtype(buffer)  # It gets that back at the end, and loses no bit before.
        buffer.data = value.to(buffer.device)

    for name in record["small"].keys() & buffers.keys():
        refill(buffers[name], record["small"][name])
    for name, (dtype, shape) in record["stored"].items():
        if name in parameters:
            for rows in values.slices(parameters[name]):
                values.write(
                    job.weights,
                    parameters[name],
                    rows,
                    file.read(name, dtype, shape, rows).reshape(parameters[name].data[rows].shape),
                )
        elif name in buffers:
            refill(buffers[name], file.read(name, dtype, shape))
        elif (owner := modules.get(name.rpartition(".")[0])) is not None:  # One that a forward pass has made.
            _torch.set_buffer(owner, name.rpartition(".")[2], file.read(name, dtype, shape))
    trainable, resting = set(record["trainable"]), set(record["in_eval_mode"])
    for name, parameter in parameters.items():
        parameter.requires_grad_(name in trainable)
    for name, module in modules.items():
        module.training = name not in resting
    for name, module in _with_extra_state(job).items():
        if name in record["extra"]:
            module.set_extra_state(record["extra"][name])
    job.trained.update(parameters[name] for name in record["stored"] if name in parameters)
    changes.frozen = None
    changes.begin(known=record["fingerprints"], moved=record["stored"])
