"""Real processes on loopback, under both launchers. The scenarios and their checks are in on_ranks.py."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import classes, tower

from lean_trainer import Trainer
from lean_trainer._ranks.strays import strays

TESTS = Path(__file__).parent
pytestmark = pytest.mark.slow


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(ranks, *options, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *address, *options]


def start(launcher, folder, scenarios, *, card=False, **variables):
    path = os.pathsep.join([str(TESTS), str(TESTS.parent), *sys.path])
    variables = {"PYTHONPATH": path, "LEAN_TRAINER_TIMEOUT": "90", "OMP_NUM_THREADS": "1"} | variables
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    variables |= {} if card else {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launcher, str(TESTS / "on_ranks.py"), str(folder), *scenarios]
    return subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def launch(launchers, ranks, folder, *scenarios, **options):
    with ExitStack() as stack:
        processes = [stack.enter_context(start(launcher, folder, scenarios, **options)) for launcher in launchers]
        printed = "".join(process.communicate()[0] for process in processes)
    print(printed)
    assert [process.returncode for process in processes] == [0] * len(processes)
    assert all(printed.count(f"of {ranks} passed {scenario}") == ranks for scenario in scenarios)


def test_two_ranks_train_as_one_process_on_the_joined_batch(tmp_path):
    same = ["uneven_labels", "unused_parameters_and_sums", "a_data_loader_is_dealt", "one_overflow_decision"]
    plans = ["eleven_bytes_a_parameter", "one_plan_for_different_budgets", "two_optimizers_take_turns"]
    launch([torchrun(2)], 2, tmp_path, *same, *plans, "out_of_memory_on_one_rank", "one_rank_stops_all")


def test_accelerate_launches_them_too_and_a_cards_strategies_compose(tmp_path):
    options = [
        "--multi_gpu",
        "--num_processes",
        "2",
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        free_port(),
    ]
    launcher = ["-m", "accelerate.commands.launch", *options]
    launch([launcher], 2, tmp_path, "with_other_strategies", "checkpoints_in_shards", PRETEND_CARD="1")


def test_a_checkpoint_of_two_nodes_resumes_on_four_ranks_and_on_one(tmp_path):
    port = free_port()
    nodes = [torchrun(1, "--nnodes", "2", "--node-rank", str(node), port=port) for node in range(2)]
    launch(nodes, 2, tmp_path, "leave_a_checkpoint")
    launch([torchrun(4)], 4, tmp_path, "uneven_labels", "go_on_from_it")
    launch([[]], 1, tmp_path, "go_on_from_it", "never_stop")
    for name in ("on-4", "on-1"):
        assert [path.name for path in (tmp_path / name).iterdir()] == ["model.safetensors"]
        found, expected = (load_file(tmp_path / folder / "model.safetensors") for folder in (name, "whole"))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("death", ["exit", "hang"])
def test_when_a_rank_dies_the_other_stops_and_the_checkpoint_is_whole(tmp_path, death):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "DEATH": death}
    shared |= {"LEAN_TRAINER_TIMEOUT": "8"} if death == "hang" else {}
    with ExitStack() as stack:
        first, second = (stack.enter_context(start([], tmp_path, ["a_rank_dies"], RANK=r, **shared)) for r in "01")
        stack.callback(second.kill)
        assert "Another rank has died, or has not answered" in first.communicate()[0]
    assert first.returncode == 1
    assert len(Trainer(tower(1)).fit(classes(8, 9), resume=tmp_path / "dying").losses) == 7


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_on_a_card(tmp_path, ranks):
    """One rank has NCCL. Two that share a card have gloo."""
    scenarios = ["uneven_labels", "with_other_strategies", "out_of_memory_on_one_rank", "checkpoints_in_shards"]
    launch([torchrun(ranks)], ranks, tmp_path, *scenarios, card=True)


def test_a_rank_with_memory_on_another_ranks_card_is_named():
    seats = [("a", 10, "first"), ("a", 11, "second"), ("b", 12, "first of b")]
    table = [(10, "first", 5 * 10**9), (11, "first", 6 * 10**8), (11, "second", 5 * 10**9), (12, "first", 10**9)]
    (message,) = strays(seats, 0, table)
    assert message.startswith("Process 11 (rank 1) holds 600 MB on the card of rank 0")
    assert not strays(seats, 1, table)
