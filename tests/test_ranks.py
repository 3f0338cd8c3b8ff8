"""Real processes on loopback, under both launchers. The scenarios and their checks are in on_ranks.py."""

import pytest
import torch
from launching import fork, forked, free_port, launch, torchrun
from safetensors.torch import load_file
from support import classes, tower

from lean_trainer import Trainer
from lean_trainer._ranks.strays import strays

pytestmark = pytest.mark.slow


def test_two_ranks_train_as_one_process_on_the_joined_batch(tmp_path):
    same = [
        "uneven_labels",
        "unused_parameters_and_sums",
        "terms_with_counts_of_their_own",
        "gradient_hooks_see_the_joined_gradient",
        "one_overflow_decision",
    ]
    data = ["a_data_loader_is_dealt", "each_sample_counts_once"]
    memory = ["eleven_bytes_a_parameter", "sharded_weights_need_less_and_are_whole_for_hooks"]
    plans = ["one_plan_for_different_budgets", "a_gradient_penalty_rules_out_sharded_weights"]
    optimizers = ["two_optimizers_take_turns", "a_sharded_optimizer_serves_another_trainer"]
    faults = ["out_of_memory_on_one_rank", "one_rank_stops_all"]
    launch([torchrun(2)], 2, tmp_path, *same, *data, *memory, *plans, *optimizers, *faults)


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
    saving = ["checkpoints_in_shards", "a_second_trainer_saves_where_rank_0_has_saved_alone"]
    sharding = [
        "sharded_state_stays_sharded_when_the_batches_shrink_again",
        "sharded_weights_that_the_host_cannot_hold_are_refused",
    ]
    launch([launcher], 2, tmp_path, "with_other_strategies", *saving, *sharding, PRETEND_CARD="1")


def test_a_checkpoint_of_two_nodes_resumes_on_four_ranks_and_on_one(tmp_path):
    port = free_port()
    nodes = [torchrun(1, "--nnodes", "2", "--node-rank", str(node), port=port) for node in range(2)]
    launch(nodes, 2, tmp_path, "leave_a_checkpoint")
    fork(4, tmp_path, "uneven_labels", "go_on_from_it")
    fork(1, tmp_path, "go_on_from_it", "never_stop")
    for name in ("on-4", "on-1"):
        assert [path.name for path in (tmp_path / name).iterdir()] == ["model.safetensors"]
        found, expected = (load_file(tmp_path / folder / "model.safetensors") for folder in (name, "whole"))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("death", ["exit", "hang"])
def test_when_a_rank_dies_the_other_stops_and_the_checkpoint_is_whole(tmp_path, death):
    patience = "4" if death == "hang" else "60"
    printed, codes = forked(2, tmp_path, "a_rank_dies", wait_for=1, DEATH=death, LEAN_TRAINER_TIMEOUT=patience)
    assert "Another rank has died, or has not answered" in printed
    assert codes == [1]
    assert len(Trainer(tower(1)).fit(classes(8, 9), resume=tmp_path / "dying").losses) == 7


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_on_a_card(tmp_path, ranks):
    """One rank has NCCL. Two that share a card have gloo."""
    scenarios = ["uneven_labels", "with_other_strategies", "out_of_memory_on_one_rank", "checkpoints_in_shards"]
    launch([torchrun(ranks)], ranks, tmp_path, *scenarios, "each_way_takes_less_of_a_card", card=True)


def test_a_rank_with_memory_on_another_ranks_card_is_named():
    seats = [("a", 10, "first"), ("a", 11, "second"), ("b", 12, "first of b")]
    table = [(10, "first", 5 * 10**9), (11, "first", 6 * 10**8), (11, "second", 5 * 10**9), (12, "first", 10**9)]
    (message,) = strays(seats, 0, table)
    assert message.startswith("Process 11 (rank 1) holds 600 MB on the card of rank 0")
    assert not strays(seats, 1, table)
