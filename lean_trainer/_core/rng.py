"""Reads and sets the states of random number generators of any library, also as plain data for a checkpoint."""

import contextlib
import pickle
import random
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lean_trainer._core import _torch

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def held_by(name: str, attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}:{key}", value) for key, value in attributes.items() if isinstance(value, GENERATORS))


def of_process() -> dict[str, Any]:
    return {"torch": torch.default_generator, "python": random, "numpy": np.random}


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    generator: torch.Generator = torch.get_device_module(device).default_generators[device.index or 0]
    return generator


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.clone_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        with _torch.unobserved():
            generator.set_state(state.get_state())
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif state is not None:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def as_bytes(state: Any) -> bytes:
    with _torch.unobserved():
        return state.get_state().numpy().tobytes() if isinstance(state, torch.Generator) else pickle.dumps(state)


def states(generators: Mapping[str, Any]) -> dict[str, Any]:
    """As plain data, which `restore` takes."""
    return {
        name: g.get_state().numpy().copy() if isinstance(g, torch.Generator) else get_state(g)
        for name, g in generators.items()
    }


def restore(generators: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name in generators.keys() & saved.keys():
        if isinstance(generators[name], torch.Generator):
            with contextlib.suppress(RuntimeError):  # A GPU's state means nothing to a generator on the CPU.
                generators[name].set_state(torch.from_numpy(saved[name]))
        else:
            set_state(generators[name], saved[name])


def seed(generators: Iterable[Any], value: int) -> None:
    for generator in generators:
        if isinstance(generator, torch.Generator):
            generator.manual_seed(value)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(value).state
        else:
            generator.seed(value)


def derived_seed(*salt: object) -> int:
    """From the state of torch's generator, which it leaves as it is."""
    return zlib.crc32(ascii(salt).encode(), zlib.crc32(as_bytes(torch.default_generator)))


@contextlib.contextmanager
def forked(generators: Collection[Any], value: int | None = None) -> Iterator[None]:
    """Inside, they may have another seed. Afterwards they are as they were."""
    before = list(map(get_state, generators))
    try:
        if value is not None:
            seed(generators, value)
        yield
    finally:
        for generator, state in zip(generators, before, strict=True):
            set_state(generator, state)
