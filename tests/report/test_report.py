"""The memory report: its numbers against sizes worked out by hand, its reasons, and its table and page."""

import copy
import gc
import io
import itertools
import json
import pickle
import re
import weakref
from collections import OrderedDict
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
import torch
from internals import ACCOUNT_FOR, DRIVER_BYTES, Block, Rank, Reading, cuda, planner, registered, similar_runs, strays
from planner.test_situations import MetaLearner
from report_data import as_data
from support import Language, Residual, adamw, assert_same_bits, classes, flat, seed, tokens, tower, values
from torch import nn

from lean_trainer import Trainer
from lean_trainer.callbacks import Callback, SaveCheckpoints
from lean_trainer.strategies import Microbatch, Strategy

MB = 10**6


def details(report):
    """The one plan's details, once they have been seen to add up and to print."""
    (plan,) = checked(report)["plans"]
    return SimpleNamespace(**plan | plan["predicted"], by_name={each["name"]: each for each in plan["strategies"]})


def checked(report):
    data = json.loads(json.dumps(as_data(report), allow_nan=False))
    for usage in [*data["ranks"], *(plan["trial"] for plan in data["plans"] if plan["trial"])]:
        assert usage["tensors"] + usage["cache"] + usage["context"] == usage["total"]
    for plan in (plan for plan in data["plans"] if plan["predicted"]):
        predicted, parts = plan["predicted"], plan["predicted"]["parts"]
        assert sum(parts.values()) + predicted["unexplained"] == plan["trial"]["tensors"]
        assert sum(block["peak_bytes"] for block in predicted["blocks"]) == parts.get("activations", 0)
        highest = max(map(sum, zip(*predicted["timeline"].values(), strict=True)))
        assert highest == pytest.approx(sum(parts.values()), abs=len(predicted["blocks"]))
    assert str(report).isascii()
    assert max(map(len, str(report).splitlines())) <= 100
    assert Page(report._repr_html_()).open == []
    return data


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.open, self.text, self.styles = [], set(), [], "", ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}
        self.open += [tag] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if self.open[-1:] == ["style"]:
            self.styles += data
        else:
            self.text += data


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@pytest.fixture(scope="module")
def roomy():
    return Trainer(tower(4), optimizer=adamw, device="cpu", quiet=True).fit(classes(256, 2))


def test_the_parts_of_the_peak_are_those_worked_out_by_hand(roomy):
    found, model, rows = details(roomy.memory), tower(4), 256
    assert found.parts["weights"] == weight_bytes(model)
    # Two averages of each weight, and a count of steps for each tensor.
    assert found.parts["optimizer state"] == 2 * weight_bytes(model) + 4 * len(list(model.parameters()))
    # A block keeps the input and the output of its GELU, and its own output is the next one's input.
    saved = {block["name"]: block["saved_bytes"] for block in found.blocks}
    assert [saved[name] for name in "01234"] == [4 * rows * 16] + [4 * rows * (64 + 64 + 16)] * 4
    assert found.moment == "the backward pass"
    assert abs(found.unexplained) < 0.01 * roomy.peak_bytes
    assert [rank["total"] for rank in as_data(roomy.memory)["ranks"]] == [roomy.peak_bytes]
    assert str(roomy.memory).startswith("Measured peak")
    assert str(roomy.plan.memory).startswith("Predicted peak")


@pytest.mark.parametrize(
    "strategies",
    [["checkpointing"], [Microbatch(32), "half"], ["step_in_backward", "state_8bit"], ["autocast", "chunked_loss"]],
    ids=str,
)
def test_the_parts_add_up_to_the_planners_own_estimate(strategies, monkeypatch):
    estimates, account_for = [], planner.account_for

    def noting(origin):
        chosen = origin.tried.candidate
        estimates.append(chosen.again().bytes - chosen.profiled.correction)
        return account_for(origin)

    monkeypatch.setattr(ACCOUNT_FOR, noting)
    found = details(Trainer(Language(128), strategies=strategies, quiet=True).fit(tokens(160, 4, 128, 1)).memory)
    assert sum(found.parts.values()) == pytest.approx(estimates[0], rel=0.001)


def test_late_optimizer_state_is_shown_with_the_update_that_would_die():
    model = flat(128, 4)
    weights = weight_bytes(model)
    found = details(Trainer(model, fidelity="exact").plan(values(1)[0]).memory)
    assert found.moment == "the update"
    assert found.parts["gradients"] == weights
    assert found.parts["optimizer state"] == pytest.approx(2 * weights, rel=0.001)
    assert "exists only from the first update on" in found.notes[0]
    first, later = re.search(r"about ([\d.]+) kB, and go on to need ([\d.]+) MB", found.notes[0]).groups()
    assert float(first) * 1e3 == pytest.approx(2 * weights, rel=0.02)
    assert float(later) * MB > 4 * weights


def test_blocks_of_two_networks_share_no_row():
    blocks = [Block(name, "Linear", 1, 1, False) for name in ("maker.9", "maker.10", "critic.0")]
    assert list(map(len, similar_runs(blocks)[0])) == [2, 1]


def test_state_that_hardly_matters_gets_no_note(roomy):
    assert details(roomy.memory).notes == []
    assert "at exact fidelity: the plain step" in str(roomy.memory)


def test_an_update_in_buckets_gets_a_note_since_it_has_no_row():
    model = flat(128, 4)
    found = details(Trainer(model, int(4.3 * weight_bytes(model)), fidelity="exact").plan(values(1)[0]).memory)
    assert any("a few weights at a time" in note for note in found.notes)


@pytest.mark.parametrize("strategies", [[], ["half"]], ids=str)
def test_a_plan_shows_that_autocast_would_cost_a_wide_network_memory(strategies):
    model, batch = flat(128, 4), values(2)[0]
    found = details(Trainer(model, optimizer="sgd", strategies=strategies).plan(batch).memory)
    (note,) = found.notes
    assert note.startswith("autocast would cost memory")
    assert f"16-bit copies of the weights ({weight_bytes(model) / 2e3:.0f} kB)" in note
    assert found.by_name["autocast"]["why"] == ("conflict" if strategies else "costs memory")


def test_the_copies_of_an_input_that_inner_steps_retain_are_named():
    model, batch = nn.Linear(64, 1, bias=False), (torch.randn(512, 64), torch.randn(512, 1))
    copies = 11 * batch[0].nbytes // 2
    found = details(MetaLearner(model, strategies=["autocast"], quiet=True).fit([batch]).memory)
    assert found.copies[0] == {"of": "batch[0]", "count": 11, "bytes": copies}
    assert found.parts["16-bit copies of inputs"] == copies
    assert found.by_name["autocast"]["bytes"] is None  # Nothing has profiled the step without it.
    assert "not profiled" in found.by_name["autocast"]["reason"]
    passed_over = MetaLearner(model).plan(batch).memory
    assert "would retain 11 copies of batch[0] in 16 bits" in " ".join(details(passed_over).notes)
    assert details(passed_over).by_name["autocast"]["bytes"] == pytest.approx(copies, rel=0.1)


def test_an_activation_that_several_layers_cast_is_named_too():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.heads = nn.Parameter(torch.ones(8)), nn.ModuleList(nn.Linear(8, 4) for _ in range(3))

        def forward(self, x):
            x = x * self.scale
            return sum(head(x) for head in self.heads)

    found = details(Trainer(Heads(), strategies=["autocast"], quiet=True).fit(classes(256, 1)).memory)
    assert found.copies[0] == {"of": "an activation in heads.0", "count": 3, "bytes": 3 * 2 * 256 * 8}


def test_the_profile_that_only_the_report_needs_changes_nothing():
    def run(plans):
        seed(0)
        model, batches = tower(1, block=lambda width: Residual(width, nn.Dropout())), classes(8, 2)
        trainer = Trainer(model, quiet=True)
        if plans:
            assert details(trainer.plan(batches[0]).memory).by_name["autocast"]["bytes"] is not None
        return model, trainer.fit(batches)

    (model, result), (other, expected) = run(True), run(False)
    assert_same_bits(model, other)
    assert (result.losses, result.plan, result.peak_bytes) == (expected.losses, expected.plan, expected.peak_bytes)


def test_what_a_strategy_would_save_is_what_it_then_saves(roomy):
    note = details(roomy.memory).by_name["checkpointing"]
    assert (note["taken"], note["why"]) == (False, "not needed")
    assert note["time"] > 1
    result = Trainer(tower(4), optimizer=adamw, strategies=["checkpointing"], quiet=True).fit(classes(256, 2))
    assert result.peak_bytes - roomy.peak_bytes == pytest.approx(note["bytes"], rel=0.03)
    found = details(result.memory)
    assert (found.by_name["checkpointing"]["why"], found.by_name["checkpointing"]["bytes"]) == (
        "required",
        note["bytes"],
    )
    assert [block["name"] for block in found.blocks if block["recomputed"]] == ["0", "1", "2", "3"]


def test_a_budget_on_the_curve_buys_a_plan_at_least_that_fast(roomy):
    curve = details(roomy.memory).curve
    assert [point["chosen"] for point in curve] == [False] * (len(curve) - 1) + [True]
    assert all(a["budget"] < b["budget"] and a["speed"] < b["speed"] for a, b in itertools.pairwise(curve))
    point = next(point for point in curve if point["budget"] > 0.45 * roomy.peak_bytes)
    assert point["budget"] < 0.8 * roomy.peak_bytes
    result = Trainer(tower(4), int(1.03 * point["budget"]), optimizer=adamw, fidelity="exact", quiet=True).fit(
        classes(256, 1)
    )
    assert roomy.plan.predicted_seconds / result.plan.predicted_seconds > 0.97 * point["speed"]
    found = details(result.memory)
    assert {each["why"] for each in found.strategies if each["taken"]} == {"needed"}
    assert found.curve[-1]["strategies"] == {}
    assert found.curve[-1]["budget"] == pytest.approx(roomy.peak_bytes, rel=0.02)


def test_every_strategy_gets_its_reason_and_the_users_own_do_too(monkeypatch):
    def own(name, **members):
        return type(name, (Strategy,), members)

    def halves(self, cost):
        cost.activation_factor *= 0.5
        cost.time_factor *= 50

    def hoards(self, cost):
        cost.extra_bytes += 100_000

    def breaks(self, _):
        raise RuntimeError("no such luck")

    extras = [
        own("Slow", estimate=halves),
        own("Hoarder", estimate=hoards),
        own("Lossy", estimate=halves, fidelity="any"),
        own("Jealous", estimate=halves, conflicts={"checkpointing": "both take over what is saved"}),
        own("Broken", apply=breaks),
        own("Careless", estimate=breaks, fidelity="any"),
    ]
    for strategy in extras:
        monkeypatch.setitem(registered, strategy.name, strategy)
    trainer = Trainer(tower(4), 600_000, fidelity="exact", exclude=["microbatch"], quiet=True)
    notes = details(trainer.fit(classes(256, 1)).memory).by_name
    expected = {
        "checkpointing": "needed",
        "microbatch": "excluded",
        "autocast": "fidelity",
        "offload_optimizer": "no effect",
        "slow": "slower",
        "hoarder": "costs memory",
        "lossy": "fidelity",
        "jealous": "conflict",
        "broken": "failed its check",
        "careless": "fidelity",
    }
    assert notes.keys() == registered.keys()
    assert {name: notes[name]["why"] for name in expected} == expected
    assert notes["hoarder"]["bytes"] == 100_000
    assert notes["slow"]["time"] == pytest.approx(50)
    assert notes["lossy"]["bytes"] == notes["slow"]["bytes"] < 0
    assert "both take over what is saved" in notes["jealous"]["reason"]
    assert "no such luck" in notes["broken"]["reason"]
    assert {notes[name]["bytes"] for name in ("autocast", "broken", "careless", "microbatch")} == {None}


def test_what_is_offloaded_is_shown_on_the_host(gpu):
    model, strategies = flat(256, 3), ["offload_optimizer", "offload_activations"]
    trainer = Trainer(model, strategies=strategies, fidelity="exact", device=gpu, quiet=True)
    found = details(trainer.fit(values(128, 256, 1)).memory)
    assert found.on_host["optimizer state"] == 3 * 2 * 4 * 256 * 256
    assert found.on_host["activations"] >= 3 * 4 * 128 * 256
    assert found.by_name["offload_optimizer"]["bytes"] is not None


def test_a_result_is_plain_data_that_keeps_nothing_alive():
    class NoTensors(pickle.Pickler):
        def persistent_id(self, value):
            assert not isinstance(value, torch.Tensor | nn.Module)

    model = tower(1)
    result, weight = (
        Trainer(model, strategies=["checkpointing"], quiet=True).fit(classes(8, 1)),
        weakref.ref(model[0].weight),
    )
    del model
    gc.collect()
    assert weight() is None
    NoTensors(stored := io.BytesIO()).dump(result)
    again = pickle.loads(stored.getvalue())
    assert again == result
    assert as_data(again.memory) == as_data(result.memory)
    assert "Strategies" not in repr(result)


def test_a_plan_that_was_given_or_resumed_has_a_report_and_so_has_a_fit_without_steps(tmp_path):
    model, batches = tower(1), classes(8, 2)
    options = {"strategies": ["checkpointing"], "callbacks": [SaveCheckpoints(tmp_path, 1)], "quiet": True}
    trainer = Trainer(copy.deepcopy(model), "1MB", **options)
    plan = trainer.plan(batches[0])
    assert details(trainer.fit(batches, steps=1, plan=plan).memory).strategies == details(plan.memory).strategies
    nothing = Trainer(copy.deepcopy(model), "1MB", **options).fit(batches, steps=1, resume=tmp_path)
    assert checked(nothing.memory)["plans"] == []
    assert "No step was made" in str(nothing.memory)
    resumed = details(Trainer(model, "1MB", **options).fit(batches, steps=2, resume=tmp_path).memory)
    assert resumed.parts["weights"] == weight_bytes(model)
    assert any("a checkpoint" in note for note in resumed.notes)
    elsewhere = details(Trainer(model, "2MB", quiet=True).fit(batches, steps=1, plan=plan).memory)
    assert elsewhere.by_name["checkpointing"]["why"] == "given"


def test_each_optimizer_has_a_section():
    class Turns(Trainer):
        def compute_loss(self, batch, phase):
            return self.model[phase](batch[0]).square().mean()

    model = nn.ModuleDict({"small": nn.Linear(8, 8), "large": nn.Linear(8, 512)})
    optimizers = {name: adamw(part.parameters()) for name, part in model.items()}
    result = Turns(model, optimizer=optimizers, quiet=True).fit(classes(4, 1))
    plans = checked(result.memory)["plans"]
    gradients = {plan["phase"]: max(plan["predicted"]["timeline"]["gradients"]) for plan in plans}
    assert gradients == {name: weight_bytes(part) for name, part in model.items()}
    assert "The plan for large" in str(result.memory)


def test_every_rank_is_shown_and_a_stray_is_flagged(roomy):
    seats = [("host", 10 + rank, f"GPU {rank}") for rank in range(3)]
    table = [(11, "GPU 0", 600 * MB), *((pid, gpu, 5000 * MB) for _, pid, gpu in seats)]
    usages = [Reading(peak * MB, 300 * MB, 700 * MB) for peak in (9000, 5000, 5000)]
    ranks = tuple(
        Rank(at, f"cuda:{at}", 12_000 * MB, usage, tuple(strays(seats, at, table))) for at, usage in enumerate(usages)
    )
    # A rank that had no rows has the others' plan, and no profile.
    for plan in (roomy.plan, type(roomy.plan)(roomy.plan.strategies, 5000 * MB)):
        report = plan.report(9000 * MB, ranks, trained=True)
        assert [rank["tensors"] for rank in checked(report)["ranks"]] == [8000 * MB, 4000 * MB, 4000 * MB]
        assert re.search(r"2 +cuda:2 +4.00 GB +300 MB +700 MB +5.00 GB +12.0 GB", str(report))
        for shown in (str(report), Page(report._repr_html_()).text):
            assert "Process 11 (rank 1) holds 600 MB on the GPU of rank 0" in shown
            assert "Rank 0 takes 4.00 GB more" in shown
    assert "no profile" in str(report)


@pytest.mark.parametrize("driver_tells", [True, False])
def test_tensors_cache_and_context_add_up_to_the_drivers_number(monkeypatch, driver_tells):
    stats = {"reserved_bytes": {"all": {"current": 0, "peak": 0}}, "allocated_bytes": {"all": {"peak": 0}}}
    reserved, allocated, context = stats["reserved_bytes"]["all"], stats["allocated_bytes"]["all"], 600 * MB
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=16_000 * MB))
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda _: stats)
    monkeypatch.setattr(
        torch.cuda, "mem_get_info", lambda _: (16_000 * MB - context - reserved["current"], 16_000 * MB)
    )
    monkeypatch.setattr(DRIVER_BYTES, lambda _: context + reserved["current"] if driver_tells else None)
    meter = cuda.CudaMeter(None, tuple, torch.device("cuda", 0))
    for held, tensors in ((3000, 2900), (5000, 4000), (5000, 4200), (4500, 4400)):
        reserved["current"], reserved["peak"], allocated["peak"] = held * MB, held * MB, tensors * MB
        meter._read_context()
        meter._read_peak(Reading())
    assert meter.highest == Reading(5600 * MB, 800 * MB, context, assumed=not driver_tells)
    assert (meter.highest.tensors, meter.peak) == (4200 * MB, 5600 * MB)


@pytest.mark.gpu
def test_on_a_gpu_the_parts_add_up_to_what_the_driver_shows():
    shown = []

    class Looks(Callback):
        def on_step_end(self, trainer):
            shown.append(cuda.driver_bytes(trainer.device))

    model = flat(2048, 8)
    trainer = Trainer(model, fidelity="exact", callbacks=[Looks()], quiet=True)
    result = trainer.fit(values(4096, 2048))
    print(result.memory)
    found, (rank,) = details(result.memory), as_data(result.memory)["ranks"]
    assert rank["total"] == result.peak_bytes
    assert rank["tensors"] >= 3 * weight_bytes(model) and rank["context"] > 100 * MB
    assert rank["context_assumed"] == (shown[-1] is None)
    assert rank["context_assumed"] or rank["total"] == pytest.approx(max(shown), rel=0.1)
    assert found.parts["weights"] == weight_bytes(model)
    assert abs(found.unexplained) < 0.15 * found.trial["tensors"]


@pytest.mark.gpu
def test_on_a_gpu_autocasts_copies_are_named():
    batch = (torch.randn(1 << 17, 64), torch.randn(1 << 17, 1))
    report = MetaLearner(nn.Linear(64, 1, bias=False), strategies=["autocast"]).plan(batch).memory
    print(report)
    assert details(report).copies[0] == {"of": "batch[0]", "count": 11, "bytes": 11 * batch[0].nbytes // 2}
    assert details(report).by_name["autocast"]["bytes"] > 4 * batch[0].nbytes


def test_names_stay_text_in_the_table_and_on_the_page(tmp_path):
    names = ["<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "</svg></style>&amp;", "编码器"]
    names += ["\x1b[31m\n\u202e\ud800", "w" * 300]
    layers = [
        (name, nn.Sequential(nn.Linear(8, 8 + at), nn.Tanh(), nn.Linear(8 + at, 8))) for at, name in enumerate(names)
    ]
    model = nn.Sequential(OrderedDict((name, Wrapped(layer)) for name, layer in layers))
    report = Trainer(model, fidelity="exact").plan(classes(8)[0]).memory
    checked(report)
    assert all(line.isprintable() for line in str(report).splitlines())
    report.to_html(path := tmp_path / "new folder" / "memory.html")
    page = Page(path.read_text(encoding="utf-8"))
    assert all(page.text.count(name) >= 2 for name in names[:4])  # In the table, and in the picture.
    assert r"\x1b[31m\n\u202e\ud800" in page.text
    assert not {"script", "img", "link", "a", "iframe"} & set(page.tags)
    assert not any(name.startswith("on") or name in ("src", "href") for name in page.attributes)
    assert not re.search(r"url\(|@import", page.styles)
    assert "Memory over a step" in page.text and "Speed against budget" in page.text
    assert {"polygon", "polyline"} <= set(page.tags)


class Wrapped(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.up, self.middle, self.down = layers

    def forward(self, x):
        return self.down(self.middle(self.up(x)))


def test_no_style_reaches_the_notebook_around_the_report(roomy):
    page = Page(roomy.memory._repr_html_())
    selectors = [each.strip() for rule in re.findall(r"([^{}]+)\{", page.styles) for each in rule.split(",")]
    assert len(selectors) > 20
    assert all(selector.startswith((".lean-trainer-report", "@media")) for selector in selectors)
    assert not {"html", "body"} & set(page.tags) and "id" not in page.attributes


def test_a_path_that_is_no_file_is_refused(roomy, tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        roomy.memory.to_html(tmp_path)
    with pytest.raises(TypeError, match="must be a path"):
        roomy.memory.to_html(None)
