"""Tensors come back from a safetensors file bit for bit, in little memory."""

import psutil
import pytest
import torch
from internals import SAFE_OPEN, CpuMeter, Source, TensorFile, can_store, write_tensors
from safetensors import safe_open

DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype) and can_store(value)}, key=str
)


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8).tolist()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("can_map", [True, False])
def test_every_type_and_shape_comes_back_whole_and_by_rows(tmp_path, monkeypatch, can_map):
    def refuse_to_map(path, framework, backend="mmap"):
        if backend == "mmap":
            raise RuntimeError("unable to mmap: Cannot allocate memory (12)")
        return safe_open(path, framework, backend=backend)

    if not can_map:
        monkeypatch.setattr(SAFE_OPEN, refuse_to_map)
    tensors = {}
    for dtype in DTYPES:
        whole = torch.randint(2, (5, 3 * dtype.itemsize), dtype=torch.uint8).view(dtype)
        tensors |= {f"{dtype}": whole, f"one {dtype}": whole[1, 1], f"no {dtype}": whole[:0]}
    write_tensors(tmp_path / "t", {name: Source.of(tensor) for name, tensor in tensors.items()})
    with (tmp_path / "t").open("rb") as stream, torch.device("meta"):  # A default device must not matter.
        file = TensorFile(stream)
        for name, tensor in tensors.items():
            found = file.read(name, tensor.dtype, tensor.shape)
            assert (found.dtype, found.shape, bits(found)) == (tensor.dtype, tensor.shape, bits(tensor))
        for dtype in DTYPES:
            assert bits(file.read(str(dtype), dtype, (5, 3), slice(3, 6))) == bits(tensors[str(dtype)][3:])
        with pytest.raises(ValueError, match="does not have the shape"):
            file.read("torch.float32", torch.float32, (3, 5))


def test_a_large_file_is_read_in_little_memory_and_also_after_it_has_moved(tmp_path):
    rows, process = torch.ones(250, 1000), psutil.Process()
    write_tensors(path := tmp_path / "t", {"a": Source(torch.float32, (25_000, 1000), lambda: [rows] * 100)})
    with path.open("rb") as stream, CpuMeter(10**9, tuple).measure(None) as reading:
        torch.zeros(1)  # The meter's first operator imports much.
        before, growth, file = process.memory_info().rss, 0, TensorFile(stream)
        for start in range(0, 25_000, 250):
            file.read("a", torch.float32, (25_000, 1000), slice(start, start + 250))
            growth = max(growth, process.memory_info().rss - before)
    assert reading.peak == rows.nbytes
    assert growth < 50e6
    with path.open("rb") as stream:
        file = TensorFile(stream)
        path.rename(tmp_path / "moved")
        assert [file.read("a", torch.float32, (25_000, 1000), slice(0, 5000)).sum() for _ in range(2)] == [5e6] * 2
