"""Trials, retries and recomputing leave no trace in what a step can reach, and checkpoints hold what it changed."""

import array
import base64
import collections
import copy
import functools
import itertools
import json
import os
import queue
import re
import threading
import warnings
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from internals import ReachableState, Snapshot, StateTracker, Writes, replaying
from stateful import LOSSES, fit_with_rich_state, gradient_for_the_next_call, regression, shifted
from support import (
    Fault,
    Outside,
    Residual,
    assert_same_bits,
    compare,
    drift,
    plain_loop,
    plain_peak,
    reference_on,
    seed,
    sgd,
    tower,
    with_loss,
)
from torch import nn
from torch.utils.data import DataLoader

from lean_trainer import Trainer
from lean_trainer.callbacks import SaveCheckpoints


def plainly(factory, model, batches, **options):
    reference, (loss, kept) = copy.deepcopy(model), factory()
    plain_loop(reference, batches, loss, **options)
    return reference, copy.deepcopy(kept())


def fitted(loss, model, batches, *args, fit=None, **options):
    trainer = with_loss(loss)(copy.deepcopy(model), *args, optimizer=sgd, fidelity="exact", quiet=True, **options)
    seed(1)
    return trainer.model, trainer.fit(batches, **fit or {})


@pytest.mark.parametrize("kind", LOSSES)
def test_trials_a_retry_and_a_second_pass_leave_no_trace(kind):
    model, batches, fault = tower(2), regression(), Fault(step=2, call=25)
    reference, expected = plainly(LOSSES[kind], model, batches, clip_norm=1.0)
    loss, kept = LOSSES[kind]()
    with fault:
        ours, _ = fitted(loss, model, batches, clip_norm=1.0, strategies=["step_in_backward"], callbacks=[fault])
    assert fault.struck
    assert drift(ours, reference, model) < 1e-4
    assert kept() == expected


@pytest.mark.parametrize("factory", [*LOSSES.values(), gradient_for_the_next_call], ids=[*LOSSES, "gradient"])
def test_a_resumed_run_has_the_state_of_the_loss(factory, tmp_path):
    model, batches = tower(1), regression(count=6)
    reference, expected = plainly(factory, model, batches)
    for steps in (2, 4, 6):
        loss, kept = factory()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "A checkpoint cannot hold")
            ours, _ = fitted(
                loss, model, batches, callbacks=[SaveCheckpoints(tmp_path)], fit={"steps": steps, "resume": tmp_path}
            )
    assert drift(ours, reference, model) < 1e-5
    assert kept() == expected


def test_what_has_changed_and_moved_to_another_place_is_resumed(tmp_path):
    class Swapping(Trainer):
        def compute_loss(self, batch):
            self.front, self.back = self.back, self.front
            self.front.add_(batch[0].mean())
            self.pair = self.state.step, self.pair[1]
            self.pair[1]["seen"].append(self.state.step)
            return shifted(self.model, batch, self.front.sum() + len(self.pair[1]["seen"]))

    def run(*steps):
        for total in steps:
            trainer = Swapping(copy.deepcopy(model), optimizer=sgd, callbacks=[SaveCheckpoints(tmp_path / str(steps))])
            trainer.front, trainer.back, trainer.pair = torch.zeros(2), torch.ones(2), (0, {"seen": []})
            trainer.fit(batches, steps=total, resume=tmp_path / str(steps))
        return trainer.front, trainer.back, trainer.pair, trainer.model.state_dict()

    model, batches = tower(1), regression(count=6)
    torch.testing.assert_close(run(1, 3, 6), run(6), rtol=0, atol=0)


def test_stored_step_state_is_resumed_and_still_written_alike(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "checkpoints" / "step-state"
    unbroken = fit_with_rich_state(SaveCheckpoints(tmp_path, every=3), steps=6)
    resumed = fit_with_rich_state(steps=6, resume=stored)
    assert resumed.kept() == unbroken.kept()
    torch.testing.assert_close(resumed.model.weight, unbroken.model.weight)

    def keys(folder):
        section = json.loads((folder / "step-00000003" / "state.json").read_text())["step_state"]
        return set(re.findall(r'\["([a-z_]+)", ', json.dumps(section)))

    assert keys(stored) <= keys(tmp_path)


@pytest.mark.parametrize("kind", ["centre_in_a_module", "counter_in_a_cell", "small_array", "written_through_data"])
def test_a_loss_that_keeps_something_of_its_rows_is_not_split(kind):
    model, batches = tower(), regression(128)
    reference, expected = plainly(LOSSES[kind], model, batches)
    budget = int(0.6 * plain_peak(model, batches, loss=LOSSES[kind]()[0]))
    loss, kept = LOSSES[kind]()
    ours, result = fitted(loss, model, batches, budget)
    assert [strategy.name for strategy in result.plan.strategies] == ["checkpointing"]
    assert drift(ours, reference, model) < 1e-4
    assert kept() == expected


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["centre_in_a_module", "queue_of_new_objects", "large_tensor_written_in_place"])
def test_state_on_a_gpu_is_put_back_and_resumed(kind, tmp_path):
    model, batches = tower(), regression()
    reference = reference_on("cuda", model, batches, LOSSES[kind]()[0])
    for steps in (2, 4):
        options = {"strategies": ["checkpointing"], "callbacks": [SaveCheckpoints(tmp_path)]}
        ours, _ = fitted(LOSSES[kind]()[0], model, batches, **options, fit={"steps": steps, "resume": tmp_path})
    assert drift(ours, reference, model) < 1e-3


class Stateful(Trainer):
    """A queue, a count of rows, a weight that a hook anneals, and a setting that nothing changes."""

    def __init__(self, model, margin=1.0, **options):
        super().__init__(model, optimizer=sgd, quiet=True, **options)
        self.queue, self.rows, self.strength, self.margin = collections.deque(maxlen=3), 0, 1.0, margin
        self.by_class = collections.defaultdict(list)

    def compute_loss(self, batch):
        output = self.model(batch[0])
        loss = self.strength * F.mse_loss(output, batch[1] + sum(self.queue))
        self.queue.append(output.detach().mean(0))
        self.rows += len(output)
        self.by_class[self.state.step % 2].append(self.rows)
        return loss

    def on_epoch_end(self):
        self.strength /= 2


def test_a_trainers_own_attributes_are_counted_once_and_resumed(tmp_path):
    model, batches = tower(1), regression()
    unbroken = Stateful(copy.deepcopy(model))
    unbroken.plan(batches[0])
    assert (unbroken.rows, len(unbroken.queue), unbroken.by_class) == (0, 0, {})
    unbroken.fit(batches, epochs=3)
    for epochs in (1, 2, 3):
        resumed = Stateful(copy.deepcopy(model), margin=epochs, callbacks=[SaveCheckpoints(tmp_path)])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is no checkpoint")
            resumed.fit(batches, epochs=epochs, resume=tmp_path)
    assert_same_bits(resumed.model, unbroken.model)
    assert (resumed.rows, resumed.strength, resumed.by_class) == (12 * 64, 1 / 8, unbroken.by_class)
    assert (resumed.margin, resumed.queue.maxlen) == (3, 3)


def test_a_checkpoint_holds_nothing_of_what_no_step_changes(tmp_path):
    table, words = torch.randn(50_000), {f"word {number}": number for number in range(10_000)}

    def loss(model, batch):
        return shifted(model, batch, table[words["word 7"]])

    fitted(loss, tower(1), regression(), callbacks=[SaveCheckpoints(tmp_path)])
    assert json.loads(next(tmp_path.glob("*/state.json")).read_text())["step_state"] is None


def test_state_that_a_checkpoint_cannot_hold_is_named(tmp_path):
    class Own(Trainer):
        def compute_loss(self, batch):
            self.stream = (number for number in range(9))
            return shifted(self.model, batch, 0)

    with pytest.warns(UserWarning, match="A checkpoint cannot hold trainer.stream"):
        Own(tower(1), callbacks=[SaveCheckpoints(tmp_path)], quiet=True).fit(regression())


def test_a_secret_from_the_environment_stays_out_of_a_checkpoint(tmp_path, monkeypatch):
    class Own(Trainer):
        def compute_loss(self, batch):
            self.connection = {"url": f"db://me:{os.environ['DB_PASSWORD']}@localhost"}
            self.model[0].weight.uses += 1
            return shifted(self.model, batch, 0)

    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    (model := tower(1))[0].weight.uses = 0
    with pytest.warns(UserWarning, match=r"cannot hold trainer.connection\['url'\]"):
        Own(model, callbacks=[SaveCheckpoints(tmp_path)], quiet=True).fit(regression())
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.glob("*/*"))
    assert model[0].weight.uses == 4


@pytest.mark.parametrize(
    "keep",
    [str.encode, lambda s: {s: 1}, lambda s: {("url", s): 1}, lambda s: frozenset([s]), lambda s: {("url", s)}],
    ids=["bytes", "key", "tuple as key", "frozenset", "set of tuples"],
)
def test_a_secret_stays_out_in_any_form(keep, tmp_path, monkeypatch):
    own = SimpleNamespace(new=None, cache={})

    def loss(model, batch):
        own.new, own.cache[os.environ["DB_PASSWORD"]] = keep(os.environ["DB_PASSWORD"]), iter(())
        return shifted(model, batch, 0)

    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    with pytest.warns(UserWarning, match=r"cannot hold .*own\.new") as caught:
        fitted(loss, tower(1), regression(), callbacks=[SaveCheckpoints(tmp_path)])
    forms = (b"hunter2", b"hunter2".hex().encode(), base64.b64encode(b"hunter2"))
    assert not any(form in path.read_bytes() for path in tmp_path.glob("*/*") for form in forms)
    assert not any("hunter2" in str(each.message) for each in caught if "cannot hold" in str(each.message))


@pytest.mark.parametrize("strategies", [[], ["checkpointing"]])
def test_trials_leave_a_cache_of_random_draws_empty(strategies):
    def factory():
        shift = functools.cache(lambda size: torch.randn(size))
        return lambda model, batch: shifted(model, batch, shift(4) + torch.randn(4)), int

    model, batches = tower(2), regression()
    reference, _ = plainly(factory, model, batches)
    assert drift(fitted(factory()[0], model, batches, strategies=strategies)[0], reference, model) < 1e-5


def test_a_queue_that_another_thread_reads_gets_each_item_once():
    outbox, received, numbers = queue.Queue(), Outside(), Outside()

    def loss(model, batch):
        numbers.append(0)
        outbox.put(len(numbers))
        return shifted(model, batch, 0)

    reader = threading.Thread(target=lambda: [received.append(item) for item in iter(outbox.get, None)])
    reader.start()
    try:
        fitted(loss, tower(1), regression())
    finally:
        outbox.put(None)
        reader.join()
    assert received.take() == list(range(1, len(numbers) + 1))


def test_a_model_that_hooks_itself_once_does_so_again_when_resumed(tmp_path):
    class Doubles(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower, self.hooked = tower(1), False

        def forward(self, x):
            if not self.hooked:
                self.tower[0].register_forward_hook(lambda module, args, output: 2 * output)
                self.tower[0].weight.register_hook(lambda grad: 3 * grad)
                self.hooked = True
            return self.tower(x)

    def loss(model, batch):
        return shifted(model, batch, 0)

    model, batches = Doubles(), regression()
    reference, _ = plainly(lambda: (loss, int), model, batches)
    for steps in (2, 4):
        fit = {"steps": steps, "resume": tmp_path}
        with pytest.warns(UserWarning, match="cannot hold model.hooked"):
            ours, _ = fitted(loss, model, batches, callbacks=[SaveCheckpoints(tmp_path)], fit=fit)
    assert drift(ours, reference, model) < 1e-5


@pytest.mark.parametrize("home", ["the model", "a closure"])
def test_features_that_hooks_gather_are_not_gathered_again_by_recomputing(home):
    def build():
        seed(0)
        model, features = tower(), []
        if home == "the model":
            model.features = features
        for block in model[1:-1]:
            block.up.register_forward_hook(lambda module, args, output: features.append(output.square().mean()))

        def loss(model, batch):
            total = shifted(model, batch, 0) + sum(features) / len(features)
            features.clear()
            return total

        return model, loss

    (reference, plain), (ours, loss), batches = build(), build(), regression()
    plain_loop(reference, batches, plain)
    with_loss(loss)(ours, optimizer=sgd, strategies=["checkpointing"], quiet=True).fit(batches)
    assert drift(ours, reference, build()[0]) < 1e-5


def test_copies_of_the_model_and_tables_that_a_hook_keeps_are_resumed(tmp_path):
    class Own(Trainer):
        def on_fit_start(self):
            self.target, self.means, self.records = None, {}, [{"seen": 0} for _ in range(300)]

        def compute_loss(self, batch):
            old = self.target(batch[0]) if self.target else 0
            return shifted(self.model, batch, old + sum(self.means.values()) + sum(r["seen"] for r in self.records))

        def on_step_end(self):
            self.records[self.state.step]["seen"] += 1
            self.means[id(self.model[0].bias)] = self.model[0].bias.mean().item()
            if self.state.step % 3 == 1:
                self.target = copy.deepcopy(self.model).requires_grad_(False)

    model, batches = tower(1), regression(count=6)
    Own(unbroken := copy.deepcopy(model), optimizer=sgd, quiet=True).fit(batches)
    for steps in (2, 3, 6):
        resumed = Own(copy.deepcopy(model), optimizer=sgd, callbacks=[SaveCheckpoints(tmp_path)], quiet=True)
        resumed.fit(batches, steps=steps, resume=tmp_path)
    assert_same_bits(resumed.model, unbroken)


def test_a_walk_that_is_updated_holds_what_a_new_one_would_find():
    shared, written = [torch.ones(2)], Writes()
    owner = SimpleNamespace(count=0, queue=[], first=shared, second=shared, last=torch.ones(2))
    tracker, dropped = StateTracker(lambda: {"owner": owner}, written), weakref.ref(owner.last)
    structure = tracker()[0].structure
    for step in range(4):
        owner.count, owner.first, owner.last = step, None, torch.ones(2)
        owner.queue = [*owner.queue, {"pair": (torch.ones(1), [step])}][-2:]
        (updated,), fresh = tracker(), ReachableState({"owner": owner}, written)
        assert (updated.found.keys(), updated.unchanged()) == (fresh.found.keys(), True)
        owner.queue[-1]["pair"][1].append(0)
        assert [held.holder for held in updated.changed()] == [[step, 0]]
        assert step or updated.structure is structure
    assert dropped() is None


def test_an_updated_walk_drops_a_cycle_and_keeps_what_it_shared():
    shared, written = [torch.ones(2)], Writes()
    owner = SimpleNamespace(shared=shared, ring=SimpleNamespace(shared=shared, own=torch.ones(2)))
    owner.ring.next = SimpleNamespace(next=owner.ring, owner=owner)
    first = ReachableState({"owner": owner}, written)
    owner.ring = None
    updated = first.updated(frozenset())
    assert updated.found.keys() == ReachableState({"owner": owner}, written).found.keys()
    assert (len(updated.loose), len(first.loose), len(first.changed())) == (1, 2, 1)


def test_a_snapshot_puts_back_buffers_subclasses_and_the_end_of_a_long_list():
    class Silent(list):
        def __iter__(self):
            raise AssertionError

    own = SimpleNamespace(raw=bytearray(2), numbers=array.array("i", [1]), silent=Silent(), history=[0.5] * 20_000)
    walk = ReachableState({"own": own}, Writes())
    past = Snapshot([walk], torch.device("cpu"))
    assert walk.unchanged()
    for container in vars(own).values():
        container.append(7)
    assert past.lost() == []
    past.restore()
    assert [len(container) for container in vars(own).values()] == [2, 1, 0, 20_000]
    assert walk.unchanged()


def test_an_iterator_in_a_closure_is_back_once_its_items_are_handed_out_again():
    numbers = source = iter(range(9))

    def draw():
        return next(numbers)

    with replaying([ReachableState({"draw": draw}, Writes())]) as drawn:
        assert [draw(), draw()] == [0, 1]
    assert [str(place) for place in drawn] == ["draw.numbers"]
    assert [draw(), draw(), draw()] == [0, 1, 2]
    assert numbers is source


def test_scripted_modules_and_odd_tensors_are_walked_past(tmp_path):
    odd = [torch.ones(2, dtype=torch.cfloat).conj(), torch.eye(2).to_sparse(), torch.ones(2, device="meta")]
    with warnings.catch_warnings(action="ignore"):
        model = nn.Sequential(tower(1), torch.jit.script(nn.Linear(4, 4)))
    trainer = with_loss(lambda model, batch: shifted(model, batch, len(odd)))
    assert len(trainer(model, callbacks=[SaveCheckpoints(tmp_path)], quiet=True).fit(regression()).losses) == 4


def test_lazy_layers_get_their_shapes_without_a_trace():
    loss, kept = LOSSES["counter_in_a_cell"]()
    with_loss(loss)(nn.Sequential(nn.LazyLinear(4)), quiet=True).fit(regression())
    assert kept() == 4 * 64


ITERATORS = {
    "a count": lambda: map(float, itertools.count()),
    "a generator": lambda: (torch.full((4,), float(number)) for number in range(99)),
    "a shuffled loader": lambda: iter(DataLoader(torch.arange(396.0).view(99, 4) / 99, shuffle=True)),
}


@pytest.mark.parametrize("kind", ITERATORS)
def test_what_trials_draw_from_an_iterator_is_handed_out_again(kind):
    def factory():
        seed(2)
        holder = {"extra": (source := ITERATORS[kind]())}
        return (
            lambda model, batch: shifted(model, batch, next(holder["extra"]) + torch.rand(())),
            lambda: holder["extra"] is source,
        )

    model, batches = tower(), regression(128)
    reference, _ = plainly(factory, model, batches)
    budget = int(0.6 * plain_peak(model, batches, loss=factory()[0]))
    loss, is_back = factory()
    with pytest.warns(UserWarning, match="draws from .*extra.*cannot be wound back"):
        ours, result = fitted(loss, model, batches, budget)
    assert drift(ours, reference, model) < 1e-5
    assert is_back()
    assert "microbatch" not in str(result.plan.strategies)


def test_state_that_the_walk_cannot_find_is_named_before_training_and_never_run_twice(tmp_path):
    (log := tmp_path / "calls").write_text("")

    def loss(model, batch):
        log.write_text(log.read_text() + "x")
        return shifted(model, batch, len(log.read_text()) / 10)

    class Counts(with_loss(loss)):
        def on_step_end(self):
            calls.append(len(log.read_text()))
            said.append(len(caught))

    model, batches, calls, said = tower(), regression(128), [], []
    budget = int(0.6 * plain_peak(model, batches, loss=loss))
    with pytest.warns(UserWarning, match="hidden state") as caught:
        Counts(model, budget, optimizer=sgd, clip_norm=1.0, fidelity="exact", quiet=True).fit(batches)
    assert said == [1] * 4
    assert [after - before for before, after in itertools.pairwise(calls)] == [1, 1, 1]
    with pytest.raises(ValueError, match="cannot be put back"), pytest.warns(UserWarning, match="hidden state"):
        with_loss(loss)(model, strategies=["microbatch"]).fit(batches)


def test_dropout_and_statistics_are_no_hidden_state():
    model = tower(block=lambda width: Residual(width, nn.Sequential(nn.Dropout(0.2), nn.BatchNorm1d(4 * width))))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compare(model, regression(), share=0.6)
