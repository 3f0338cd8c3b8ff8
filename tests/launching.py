"""Starts on_ranks.py on loopback: under a launcher, or forked from one process that has paid for the imports."""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

TESTS = Path(__file__).parent
SCRIPT = str(TESTS / "on_ranks.py")
_LONGEST = 280


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(ranks, *options, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *address, *options]


def _environment(gpu, variables):
    path = os.pathsep.join([str(TESTS), str(TESTS.parent), *sys.path])
    variables = {"PYTHONPATH": path, "LEAN_TRAINER_TIMEOUT": "60", "OMP_NUM_THREADS": "1"} | variables
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return variables | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})


def _assert_passed(printed, codes, ranks, scenarios):
    print(printed)
    assert set(codes) == {0}
    assert all(printed.count(f"of {ranks} passed {scenario}\n") == ranks for scenario in scenarios)


def launch(launchers, ranks, folder, *scenarios, gpu=False, **variables):
    log, options = folder / f"ranks-{free_port()}.log", {"env": os.environ | _environment(gpu, variables)}
    with ExitStack() as stack:
        options |= dict.fromkeys(("stdout", "stderr"), stack.enter_context(log.open("a")))
        commands = ([sys.executable, *launcher, SCRIPT, str(folder), *scenarios] for launcher in launchers)
        processes = [stack.enter_context(subprocess.Popen(command, **options)) for command in commands]
        for process in processes:
            stack.callback(process.terminate)
        with suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(_LONGEST)
    _assert_passed(log.read_text(), [process.returncode for process in processes], ranks, scenarios)


def _as_a_rank(variables, arguments, log):
    os.environ.update(variables)
    sys.argv = [SCRIPT, *arguments]
    with open(log, "a") as sys.stdout:
        runpy.run_path(SCRIPT, run_name="__main__")


def forked(ranks, folder, *scenarios, wait_for=None, **variables):
    """What the ranks printed, and the exit codes of the first `wait_for`."""
    context, log = multiprocessing.get_context("forkserver"), folder / f"ranks-{free_port()}.log"
    context.set_forkserver_preload(
        ["lean_trainer.trainer", "torch._dynamo", "torch.distributed.fsdp", "accelerate", "pytest"]
    )
    shared = _environment(False, variables) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    each = [shared | {"RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)]
    processes = [context.Process(target=_as_a_rank, args=(own, [str(folder), *scenarios], log)) for own in each]
    with ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(process.kill)
        for process in processes[:wait_for]:
            process.join(_LONGEST)
        return log.read_text(), [process.exitcode for process in processes[:wait_for]]


def fork(ranks, folder, *scenarios):
    _assert_passed(*forked(ranks, folder, *scenarios), ranks, scenarios)
