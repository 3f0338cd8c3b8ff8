"""The machine's limits and torch's global settings."""

import copy
from types import SimpleNamespace

import pytest
import torch
from internals import HOST_LOCK, HOST_ROOT, KEEP_BUSY, cuda, host
from support import adamw, classes, drift, plain_loop, tower

from lean_trainer import Trainer
from lean_trainer.callbacks import EMA, SaveCheckpoints

GB = 10**9
V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/memory"
TREES = {
    "a limit on the own group": {
        "proc/self/cgroup": "0::/slurm/job",
        f"{V2}/slurm/memory.max": "max",
        f"{V2}/slurm/job/memory.max": 2 * GB,
        f"{V2}/slurm/job/memory.stat": f"anon {GB // 4}\nfile {GB}\nshmem {GB // 4}",
    },
    "a parent whose other children leave less": {
        "proc/self/cgroup": "0::/user/job/step",
        f"{V2}/user/memory.max": 8 * GB,
        f"{V2}/user/memory.stat": f"anon {6 * GB}\nshmem {GB // 2}",
        f"{V2}/user/job/memory.high": 2 * GB,
        f"{V2}/user/job/memory.stat": "anon 0\nshmem 0",
    },
    "version 1": {
        "proc/self/cgroup": "5:cpu:/other\n4:hugetlb,memory:/slurm/job\n0::/",
        f"{V1}/slurm/memory.limit_in_bytes": 2 * GB,
        f"{V1}/slurm/memory.stat": f"rss 0\ntotal_rss {GB // 4}\ntotal_shmem {GB // 4}",
        f"{V1}/slurm/job/memory.limit_in_bytes": 2**63 - 4096,
    },
    "a container that mounts only its part": {
        "proc/self/cgroup": "4:memory:/docker/abc/job",
        "proc/self/mountinfo": "40 36 0:36 /docker/abc /groups/mem rw shared:1 - cgroup cgroup rw,memory",
        "groups/mem/job/memory.limit_in_bytes": 2 * GB,
        "groups/mem/job/memory.stat": f"total_rss {GB // 2}",
    },
    "no proc": {f"{V2}/memory.max": 2 * GB, f"{V2}/memory.stat": f"anon {GB // 2}"},
}


@pytest.mark.parametrize("name", TREES)
def test_the_least_limit_of_the_cgroups_counts(tmp_path, monkeypatch, name):
    for path, content in TREES[name].items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    monkeypatch.setattr(HOST_ROOT, tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=23 * GB, total=32 * GB))
    assert host.host_memory() == (1.5 * GB, 2 * GB)


def check_offloading(strategies):
    start, batches = tower(2, width=128), classes(16)
    reference, model = copy.deepcopy(start), copy.deepcopy(start)
    plain_loop(reference, batches, optimizer=adamw)
    with pytest.warns(UserWarning, match="pageable"):
        Trainer(model, optimizer=adamw, strategies=strategies, fidelity="exact", exclude=["compile"]).fit(batches)
    assert drift(model, reference, start) < 2e-3


def test_a_refusal_to_lock_pages_is_cleared_and_they_are_never_unlocked(request, monkeypatch):
    calls, lock = [], host._lock
    request.getfixturevalue("pretend_gpu")
    runtime = SimpleNamespace(cudaHostRegister=lambda *_: calls.append("refused") or 2, cudaHostUnregister=calls.append)
    monkeypatch.setattr(HOST_LOCK, lock)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(KEEP_BUSY, lambda cycles: calls.append("launched"))
    check_offloading(["offload_optimizer"])
    assert calls == ["refused", "launched"] * (len(calls) // 2)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["offload_optimizer", "offload_weights"])
def test_offloading_goes_on_when_cuda_refuses_to_lock_pages(monkeypatch, strategy):
    Trainer(tower(1), exclude=["compile"]).plan(classes()[0])  # The link is measured once, for all later tests.
    lock = host._lock
    monkeypatch.setattr(HOST_LOCK, lambda address, size: lock(0, size))  # A real error of the runtime.
    check_offloading([strategy])
    assert torch.ones(2, device="cuda").sum().item() == 2


VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


@pytest.mark.parametrize("variable", VARIABLES)
def test_a_refusal_of_expandable_segments_is_read_from_either_variable(monkeypatch, variable):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr("sys.platform", "linux")
    for name in VARIABLES:
        monkeypatch.setenv(name, "max_split_size_mb:64")
    assert cuda._may_expand()
    monkeypatch.setenv(variable, "max_split_size_mb:64, expandable_segments: False")
    assert not cuda._may_expand()


@pytest.mark.gpu
def test_a_run_keeps_expandable_segments_off(monkeypatch):
    def expands():
        return torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]

    class Looking(Trainer):
        def on_step_end(self):
            seen.append(expands())

    seen = []
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:False")
    Looking(tower(1), exclude=["compile"]).fit(classes())
    assert seen == [expands()] * 3


def check_resumed(folder, start, batches, **options):
    def fit(*saving, **arguments):
        trainer = Trainer(copy.deepcopy(start), callbacks=[EMA(0.5), *saving], exclude=["compile"], **options)
        return trainer.model, trainer.fit(batches, batches[:1], **arguments).losses

    whole, expected = fit()
    fit(SaveCheckpoints(folder), steps=2)
    resumed, losses = fit(resume=folder)
    assert losses == pytest.approx(expected[2:], rel=2e-2)
    assert drift(resumed, whole, start) < 0.05


@pytest.mark.parametrize("strategies", [[], ["half", "state_8bit", "offload_optimizer"]])
def test_it_resumes_under_another_default_device(tmp_path, gpu, request, strategies):
    """On the pretended GPU, a tensor that is made on the default device has no values."""
    start, batches = tower(2, width=128), classes(16, 4)
    request.addfinalizer(lambda: torch.set_default_device(None))
    torch.set_default_device("cuda" if gpu.type == "cuda" else "meta")
    check_resumed(
        tmp_path, start, batches, strategies=strategies, fidelity="compressed" if strategies else "exact", lr=1e-2
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_it_resumes_under_another_default_dtype(tmp_path, each_device, request, dtype):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    check_resumed(tmp_path, tower(2, width=128), classes(16, 4), fidelity="exact", lr=1e-2)
