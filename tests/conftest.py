import gc

import pytest
import torch
from support import seed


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
    seed(0)
    gc.collect()
    gc.freeze()  # Collections inside the test need not walk every imported module again.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def each_device(request):
    """Runs a test once without a card and once with one, which a Trainer then takes by itself."""
