import contextlib
import gc
import os
import signal
from dataclasses import replace

import pytest
import torch
from internals import (
    CPU_METER_COUNT,
    GRAPH_RUNNER_CAPTURE,
    HOST_LOCK,
    HOST_SYNCHRONIZE,
    IS_ACCELERATOR,
    TIME_MODEL_CPU,
    UNOWNED,
    CpuMeter,
    _pool,
    time_model,
)
from support import seed

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that a test builds.


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _seeded(request, monkeypatch):
    torch.set_num_threads(4 if request.node.get_closest_marker("gpu") else 1)
    if not request.node.get_closest_marker("gpu"):  # The other tests are about the CPU, on any machine.
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("OMP_NUM_THREADS", "1")  # A subprocess's threads would spin while they wait for a core.
    seed(0)
    gc.collect()
    gc.freeze()  # Collections inside the test need not walk every imported module again.


@pytest.fixture(autouse=True)
def _default_handlers():
    """A shell's `&` ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler), signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGINT, before[0])
    signal.signal(signal.SIGTERM, before[1])


@pytest.fixture
def pretend_rates(monkeypatch):
    """Changes the rates that the cost model takes the CPU to have."""

    def change(**rates):
        monkeypatch.setattr(TIME_MODEL_CPU, replace(time_model._CPU, **rates))
        time_model.rates_of.cache_clear()

    yield change
    time_model.rates_of.cache_clear()


@pytest.fixture
def pretend_gpu(monkeypatch):
    pretend(monkeypatch)


def pretend(monkeypatch):
    """Runs on the CPU the code that is meant for a GPU. Copies are immediate, and a graph is run again in Python."""

    def capture(inlet, body, device, pool):
        inlet.allocate(device)
        return body

    def is_pinned(storage):
        with contextlib.suppress(RuntimeError):  # A tensor that is known to be zero has no address.
            return storage.data_ptr() in _pool.lent

    count = CpuMeter._count
    monkeypatch.setattr(IS_ACCELERATOR, lambda device: True)
    monkeypatch.setattr(HOST_LOCK, lambda address, size: None)
    monkeypatch.setattr(HOST_SYNCHRONIZE, lambda: None)
    monkeypatch.setattr(GRAPH_RUNNER_CAPTURE, capture)
    monkeypatch.setattr(UNOWNED, torch.Tensor.detach)
    monkeypatch.setattr(CPU_METER_COUNT, lambda self, storage: is_pinned(storage) or count(self, storage))


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """The device of a test that runs once on a pretended GPU and once on a real one."""
    if request.param == "pretend":
        request.getfixturevalue("pretend_gpu")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return torch.device("cpu" if request.param == "pretend" else "cuda")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def each_device(request):
    """Runs a test once without a GPU and once with one, which a Trainer then takes by itself."""
