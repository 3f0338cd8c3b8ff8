"""Checkpoints that the first release wrote, under each kind of strategy, resume with their own plans."""

import ast
import dataclasses
import json
from pathlib import Path

import pytest
import torch
from internals import MEAN, BuiltInStrategy, Plan, StepFacts, Weighting, records, registered
from support import Language, drift, seed

import lean_trainer
from lean_trainer import Trainer
from lean_trainer.callbacks import SaveCheckpoints
from lean_trainer.strategies import Autocast, Half, Microbatch, Strategy

STORED = Path(__file__).parents[1] / "stored" / "checkpoints"
PLANS = {
    "microbatched": lambda: ["microbatch", "checkpointing", Autocast(torch.float16, initial_scale=64), "ddp"],
    "compensated": lambda: [Half(compensated=True), "chunked_loss", "step_in_backward", "factored_optimizer"],
    "offloaded": lambda: ["offload_weights", "offload_optimizer", "offload_activations", "half"],
    "without-effect": lambda: ["channels_last", "cuda_graph", "shard_optimizer", "stateless_optimizer"],
}
#: What the first release stores of its strategies. A new setting may add a key, and none may ever change.
SETTING_KEYS = {
    "fidelity", "_idle", "_excuse", "_aside", "_automatic", "_fixed", "_traits", "dtype", "initial_scale", "keep",
    "compensated", "_careful", "_inner_recompute", "_blocks", "_found", "_avoid", "_copy_inputs", "_tapes", "_failure",
    "rows", "_pieces", "_smallest", "_caveat", "_heads", "_quota", "_fraction", "_names", "_bytes", "_stay", "_ranks",
    "whole_heads", "without_grad", "recomputing", "tile_bytes", "by_block", "random",
}  # fmt: skip


def untrained():
    model = Language(vocabulary=2048, width=8)
    for index, parameter in enumerate(model.parameters()):
        parameter.data = ((torch.arange(parameter.numel()) * 7 + index) % 17 - 8).view(parameter.shape) / 32
    model.embedding.requires_grad_(False)
    return model


def run(strategies, *callbacks, **fit):
    """What wrote the stored checkpoints, with steps=2."""
    ids = (torch.arange(4 * 8 * 12) * 37 % 2048).view(4, 8, 12)
    trainer = Trainer(untrained(), "1GB", strategies=strategies, callbacks=callbacks, device="cpu", quiet=True)
    seed(1)
    return trainer.model, trainer.fit([{"input_ids": each, "labels": each} for each in ids], **fit)


def keys_in(node, path=()):
    """The way to every name in a checkpoint's state."""
    if isinstance(node, list):
        return {found for item in node for found in keys_in(item, path)}
    if not isinstance(node, dict):
        return set()
    named = [(key if isinstance(key, str) else "", value) for key, value in node.get("dict", node.items())]
    return {found for key, value in named for found in {(*path, key), *keys_in(value, (*path, key))}}


@pytest.mark.parametrize("name", PLANS)
def test_a_released_checkpoint_keeps_its_plan_and_its_names(name, request, tmp_path):
    if name == "offloaded":
        request.getfixturevalue("pretend_gpu")
    whole, expected = run(PLANS[name](), SaveCheckpoints(tmp_path, every=2), steps=4)
    resumed, result = run(PLANS[name](), steps=4, resume=STORED / name)
    assert result.plan == expected.plan
    assert "not searched for" in str(result.memory)
    assert drift(resumed, whole, untrained()) < 0.05

    def names(folder):
        found = keys_in(json.loads((folder / "step-00000002" / "state.json").read_bytes()))
        return {path for path in found if "weighting" not in path}  # That record has a migration.

    assert names(STORED / name) <= names(tmp_path)


def test_a_setting_that_the_user_has_changed_outranks_the_stored_plan():
    strategies = [Microbatch(rows=4), *PLANS["microbatched"]()[1:]]
    _, result = run(strategies, steps=4, resume=STORED / "microbatched")
    assert next(strategy for strategy in result.plan.strategies if strategy.name == "microbatch").rows == 4
    assert "not searched for" not in str(result.memory)


def stored_keys(strategy):
    return records.of_plan(Plan((strategy,), 0))["strategies"][0]["settings"].keys()


def test_built_in_strategies_store_only_the_frozen_keys():
    """A strategy has the settings that its constructor makes, and those that any `with_settings` gives it."""
    sources = (path.read_text(encoding="utf-8") for path in Path(lean_trainer.__file__).parent.rglob("*.py"))
    nodes = (node for source in sources if "with_settings" in source for node in ast.walk(ast.parse(source)))
    calls = (node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "with_settings")
    changed = {keyword.arg for call in calls for keyword in call.keywords if keyword.arg}
    built_in = [kind() for kind in registered.values() if issubclass(kind, BuiltInStrategy)]
    assert {name for name in changed if not any(hasattr(strategy, name) for strategy in built_in)} == set()
    found = set()
    for strategy in built_in:
        settings = {name: getattr(strategy, name) for name in changed if hasattr(strategy, name)}
        found |= stored_keys(strategy.with_settings(**settings))
    assert found == SETTING_KEYS


def test_a_users_strategy_stores_its_settings_under_their_own_names():
    assert stored_keys(Strategy().with_settings(microbatches=2, _min_rows=1)) == {"microbatches", "_min_rows"}


def test_a_weighting_is_stored_whole_under_its_frozen_keys():
    weighting = Weighting((MEAN,), True, True, False, (0,), True, ((True, 0.5),))
    record, restored = records.of_findings(StepFacts(weighting=weighting)), StepFacts()
    assert list(record["weighting"]) == ["kinds", "whole", "clamped", "adds_up", "divisors", "scheduled", "forms"]
    assert len(record["weighting"]) == len(dataclasses.fields(Weighting))
    records.restore_findings(restored, record)
    assert restored.weighting == weighting
