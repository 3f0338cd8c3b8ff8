"""Safetensors files, written and read a slice at a time.

The safetensors package reads them. Its writer wants every tensor whole and on the host before it writes the first,
which does not fit beside a model that fills its budget.
"""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.tensors import slices

_CODES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.bool: "BOOL",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ", torch.float8_e5m2fnuz: "F8_E5M2FNUZ", torch.float8_e8m0fnu: "F8_E8M0",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
}  # fmt: skip
#: The format lacks these. Each element is stored as a row of another type.
_STAND_INS = {torch.complex128: torch.float64, torch.complex32: torch.float16, torch.float4_e2m1fn_x2: torch.uint8}
_CHUNK, _WORTH_A_THREAD, _MOST_MAPPED = 1 << 22, 1 << 20, 1 << 24


@dataclass(frozen=True)
class Source:
    """`parts` gives the tensor's rows in order."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: Callable[[], Iterable[Tensor]]

    @classmethod
    def of(cls, tensor: Tensor) -> "Source":
        data = tensor.detach()
        return cls(data.dtype, tuple(data.shape), lambda: (data[rows] for rows in slices(data, data.device)))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def is_native(dtype: torch.dtype) -> bool:
    """Whether any reader of the format gets the tensor back as it was."""
    return dtype in _CODES


def can_store(dtype: torch.dtype) -> bool:
    return dtype in _CODES or dtype in _STAND_INS


def write_file(path: Path, chunks: Iterable[Any]) -> dict[str, int]:
    """Returns the size and the checksum, once the bytes are on the disk."""
    checksum = 0
    with path.open("wb") as file, ThreadPoolExecutor(1) as beside:
        for chunk in chunks:
            summing = beside.submit(zlib.crc32, chunk, checksum) if len(chunk) >= _WORTH_A_THREAD else None
            file.write(chunk)
            checksum = summing.result() if summing else zlib.crc32(chunk, checksum)
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "crc32": checksum}


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def write_tensors(path: Path, sources: Mapping[str, Source], metadata: dict[str, str] | None = None) -> dict[str, int]:
    order = sorted(sources, key=lambda name: -sources[name].dtype.itemsize)  # That aligns each to its own size.
    header: dict[str, Any] = {"__metadata__": {**(metadata or {}), "format": "pt"}}
    offset = 0
    for name in order:
        source = sources[name]
        stored = _STAND_INS.get(source.dtype, source.dtype)
        shape = source.shape if stored is source.dtype else (*source.shape, source.dtype.itemsize // stored.itemsize)
        header[name] = {"dtype": _CODES[stored], "shape": shape, "data_offsets": [offset, offset + source.nbytes]}
        offset += source.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterable[Any]:
        yield len(text).to_bytes(8, "little") + text
        for name in order:
            for part in sources[name].parts() if sources[name].nbytes else ():
                dense = part.resolve_conj().resolve_neg().to("cpu").contiguous()
                yield dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data

    return write_file(path, chunks())


class Tensors(Protocol):
    def read(self, name: str, dtype: torch.dtype, shape: Iterable[int], rows: slice | None = None) -> Tensor: ...


@dataclass
class TensorDict:
    """Tensors in memory, read as those of a file are."""

    tensors: Mapping[str, Tensor]

    @staticmethod
    def of(sources: Mapping[str, Source]) -> dict[str, Tensor]:
        found = {name: torch.empty(each.shape, dtype=each.dtype, device="cpu") for name, each in sources.items()}
        for name, source in sources.items():
            rest = found[name].view(-1)
            for part in source.parts():
                rest[: part.numel()], rest = part.reshape(-1), rest[part.numel() :]
        return found

    def read(self, name: str, dtype: torch.dtype, shape: Iterable[int], rows: slice | None = None) -> Tensor:
        return self.tensors[name][rows or ...].to("cpu", copy=True)


class TensorFile:
    """Gives copies on the host, which share nothing with the file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._map()

    def _map(self) -> None:
        self._touched = 0
        with _torch.unobserved(), torch.device("cpu"):
            try:
                self._reader = safe_open(self._file.name, "pt")
            except RuntimeError:  # Linux will not map more than the host's memory. This reads whole tensors instead.
                self._reader = safe_open(self._file.name, "pt", backend="pread")

    def _is_in_place(self) -> bool:
        name = self._file.name
        return os.path.exists(name) and os.path.samestat(os.stat(name), os.fstat(self._file.fileno()))

    def read(self, name: str, dtype: torch.dtype, shape: Iterable[int], rows: slice | None = None) -> Tensor:
        if self._touched > _MOST_MAPPED and self._is_in_place():
            self._map()  # Pages that have been read stay in memory for as long as their mapping does.
        sizes, stored = list(shape), self._reader.get_slice(name)
        if stored.get_shape()[: len(sizes)] != sizes or stored.get_dtype() != _CODES[_STAND_INS.get(dtype, dtype)]:
            raise ValueError(f"The checkpoint's {name!r} does not have the shape and the type that it states.")
        if rows is not None:
            rows = slice(rows.start, min(rows.stop, sizes[0]))
            sizes[0] = rows.stop - rows.start
        tensor = torch.empty(sizes, dtype=dtype, device="cpu")
        if tensor.numel():
            with _torch.unobserved(), torch.device("cpu"):  # A meter would count the whole file for a view of it.
                part = self._reader.get_tensor(name) if rows is None else stored[rows]
                tensor.view(-1).view(torch.uint8).copy_(part.reshape(-1).view(torch.uint8))
        self._touched += tensor.nbytes
        return tensor
