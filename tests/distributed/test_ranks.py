"""Real processes on loopback, under both launchers. The scenarios and their checks are in the files beside this one."""

import pytest
import torch
from internals import strays
from launching import fork, forked, free_port, launch, torchrun
from safetensors.torch import load_file
from support import classes, tower

from lean_trainer import Trainer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "scenarios",
    [
        (
            "uneven_labels", "accumulated_with_an_uneven_tail", "unused_parameters_and_sums",
            "terms_with_counts_of_their_own", "gradient_hooks_see_the_joined_gradient", "one_overflow_decision",
            "one_plan_for_different_budgets", "two_optimizers_take_turns", "out_of_memory_on_one_rank",
            "each_rank_draws_its_own_noise_and_keeps_its_seed", "one_rank_stops_all",
            "a_steady_step_has_one_message_of_ours_and_pickles_nothing", "a_new_layer_starts_from_rank_0s_weights",
        ),
        (
            "sharded_weights_need_less_and_are_gathered_for_a_hook", "only_rank_0_has_the_model",
            "a_loop_of_your_own_writes_to_sharded_weights_and_resumes", "ranks_take_different_branches",
            "weights_are_used_outside_their_blocks", "what_fsdp_cannot_take_gets_ddp_or_a_reason",
            "a_sharded_optimizer_serves_another_trainer", "a_long_batch_gets_a_sharded_plan_that_stays",
            "a_checkpoint_of_version_1_goes_on", "one_rank_may_read_weights_beside_a_barrier_and_may_not_write_them",
            "a_weight_whose_gradient_the_loss_clears_stays_whole",
            "a_rank_that_lags_reads_the_weights_of_its_own_place_in_the_program",
            "a_failure_beside_the_average_leaves_the_trained_weights",
        ),
        ("a_data_loader_is_dealt", "each_sample_counts_once", "a_metric_that_cannot_be_joined_is_refused"),
    ],
    ids=["training", "sharding", "data"],
)  # fmt: skip
def test_two_ranks_train_as_one_process_on_the_joined_batch(tmp_path, scenarios):
    fork(2, tmp_path, *scenarios)


def test_two_ranks_beneath_other_trainers_give_those_trainers_own_result(tmp_path):
    pytest.importorskip("trl"), pytest.importorskip("lightning")
    scenarios = ("transformers_averages_its_ranks", "trl_gathers_in_its_loss", "lightning_averages_its_ranks")
    launch([torchrun(2)], 2, tmp_path, *scenarios)


def test_accelerate_launches_them_too_and_a_gpus_strategies_compose(tmp_path):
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
    saving += ["sharded_weights_and_their_copies_are_saved_from_a_hook"]
    launch([launcher], 2, tmp_path, "with_other_strategies", *saving, PRETEND_GPU="1")


def test_a_checkpoint_of_two_nodes_resumes_on_four_ranks_and_on_one(tmp_path):
    port = free_port()
    nodes = [torchrun(1, "--nnodes", "2", "--node-rank", str(node), port=port) for node in range(2)]
    launch(nodes, 2, tmp_path, "leave_a_checkpoint")
    fork(4, tmp_path, "accumulated_with_an_uneven_tail", "go_on_from_it")
    fork(1, tmp_path, "go_on_from_it", "never_stop", "a_checkpoint_of_version_1_goes_on")
    for name in ("on-4", "on-1"):
        assert [path.name for path in (tmp_path / name).iterdir()] == ["model.safetensors"]
        found, expected = (load_file(tmp_path / folder / "model.safetensors") for folder in (name, "whole"))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
        torch.testing.assert_close(
            *(load_file(tmp_path / f"average-{run}") for run in (name, "whole")), rtol=0, atol=1e-5
        )


@pytest.mark.parametrize("death", ["exit", "hang"])
def test_when_a_rank_dies_the_other_stops_and_the_checkpoint_is_whole(tmp_path, death):
    patience = "4" if death == "hang" else "60"
    printed, codes = forked(2, tmp_path, "a_rank_dies", wait_for=1, DEATH=death, LEAN_TRAINER_TIMEOUT=patience)
    assert "Another rank has died, or has not answered" in printed
    assert codes == [1]
    assert len(Trainer(tower(1)).fit(classes(8, 9), resume=tmp_path / "dying").losses) == 7


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_on_a_gpu(tmp_path, ranks):
    """One rank has NCCL. Two that share a GPU have gloo."""
    scenarios = ["uneven_labels", "with_other_strategies", "out_of_memory_on_one_rank", "checkpoints_in_shards"]
    scenarios += [
        "accumulated_with_an_uneven_tail",
        "ranks_take_different_branches",
        "weights_are_used_outside_their_blocks",
    ]
    scenarios += ["sharded_weights_and_their_copies_are_saved_from_a_hook"]
    scenarios += ["one_rank_may_read_weights_beside_a_barrier_and_may_not_write_them"] * (ranks > 1)
    scenarios += ["a_rank_that_lags_reads_the_weights_of_its_own_place_in_the_program"] * (ranks > 1)
    scenarios += ["a_failure_beside_the_average_leaves_the_trained_weights"] * (ranks > 1)
    launch([torchrun(ranks)], ranks, tmp_path, *scenarios, "each_way_takes_less_of_a_gpu", gpu=True)


def test_a_rank_with_memory_on_another_ranks_gpu_is_named():
    seats = [("a", 10, "first"), ("a", 11, "second"), ("b", 12, "first of b")]
    table = [(10, "first", 5 * 10**9), (11, "first", 6 * 10**8), (11, "second", 5 * 10**9), (12, "first", 10**9)]
    (message,) = strays(seats, 0, table)
    assert message.startswith("Process 11 (rank 1) holds 600 MB on the GPU of rank 0")
    assert not strays(seats, 1, table)
