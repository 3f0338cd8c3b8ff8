"""Safetensors files, written and read a slice at a time.

The safetensors package wants every tensor whole and on the host before it writes the first, and maps the whole
file to read one. Neither fits beside a model that fills its budget.
"""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from lean_trainer._optim import values

_CODES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.bool: "BOOL",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
}  # fmt: skip
_CHUNK, _WORTH_A_THREAD = 1 << 22, 1 << 20


@dataclass(frozen=True)
class Source:
    """`parts` gives the tensor's rows in order."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: Callable[[], Iterable[Tensor]]

    @classmethod
    def of(cls, tensor: Tensor) -> "Source":
        data = tensor.detach()
        return cls(data.dtype, tuple(data.shape), lambda: (data[rows] for rows in values.slices(data, data.device)))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def can_store(dtype: torch.dtype) -> bool:
    return dtype in _CODES or dtype is torch.complex128


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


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


def write_tensors(path: Path, sources: Mapping[str, Source]) -> dict[str, int]:
    order = sorted(sources, key=lambda name: -sources[name].dtype.itemsize)  # That aligns each to its own size.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in order:
        source = sources[name]
        pairs = source.dtype is torch.complex128  # The format lacks it.
        code, shape = ("F64", [*source.shape, 2]) if pairs else (_CODES[source.dtype], source.shape)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + source.nbytes]}
        offset += source.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterable[Any]:
        yield len(text).to_bytes(8, "little") + text
        for name in order:
            for part in sources[name].parts() if sources[name].nbytes else ():
                dense = part.resolve_conj().resolve_neg().to("cpu").contiguous()
                yield _bytes_of(dense.as_strided((dense.numel(),), (1,)))

    return write_file(path, chunks())


class TensorFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        length = int.from_bytes(file.read(8), "little")
        self._header, self._start = json.loads(file.read(length)), 8 + length

    def nbytes(self, name: str) -> int:
        start, end = self._header[name]["data_offsets"]
        return int(end - start)

    def read(self, name: str, dtype: torch.dtype, shape: Iterable[int], rows: slice | None = None) -> Tensor:
        sizes, offset = list(shape), self._header[name]["data_offsets"][0]
        if math.prod(sizes) * dtype.itemsize != self.nbytes(name):
            raise ValueError(f"The checkpoint's {name!r} does not have the size that it states.")
        if rows is not None:
            offset += rows.start * self.nbytes(name) // sizes[0]
            sizes[0] = min(rows.stop, sizes[0]) - rows.start
        tensor = torch.empty(sizes, dtype=dtype, device="cpu")
        self._file.seek(self._start + offset)
        if tensor.numel():
            self._file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
        return tensor
