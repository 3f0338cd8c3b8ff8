"""A folder of checkpoints: `SaveCheckpoints` adds one atomically, and `resuming` opens the newest that is whole.

A checkpoint has the engine's state, and beside it the loop's, the loader's and the callbacks'.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lean_trainer._core import checks, rng, trees
from lean_trainer._core.encoding.tensor_file import Source, TensorFile, checksum_of, write_file, write_tensors
from lean_trainer._core.encoding.tree import Unstorable, decode, encode, storable
from lean_trainer._core.errors import warn
from lean_trainer.engine import Engine, Saved, Shard
from lean_trainer.trainer.callback import FitPlugin
from lean_trainer.trainer.export import WEIGHTS, set_aside, staging, sync_folder
from lean_trainer.trainer.state import State

if TYPE_CHECKING:
    from lean_trainer.trainer.fit_loop import FitLoop

FORMAT, VERSION, MANIFEST = "lean_trainer checkpoint", 2, "checkpoint.json"
#: The keys of the section "state", which are fields of `State` too.
_STATE_KEYS = ("step", "epoch", "loss", "metrics", "skipped", "phase")
_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
_FOREIGN_NAME = re.compile(r"checkpoint.*|.*\.(pt|pth|ckpt|bin|pkl|safetensors)")


class SaveCheckpoints(FitPlugin):
    """Writes all that `fit(resume=folder)` needs: every so many steps, at the end, and on Ctrl-C or SIGTERM.

    The newest `keep` stay, or all of them with None.
    """

    saves_checkpoints = True

    def __init__(self, folder: str | os.PathLike[str], every: int = 100, keep: int | None = 2) -> None:
        self.folder = checks.as_path("SaveCheckpoints' folder", folder)
        checks.check_count("every", every)
        checks.check_count("keep", keep, optional=True)
        self.every, self.keep = every, keep

    @contextmanager
    def around_fit(self, fit: "FitLoop") -> Iterator[None]:
        with staging(self.folder, "a checkpoint", "Nothing has been trained yet.", fit.world):
            pass  # A folder that cannot be written to is refused before training.
        self._step, self._saved = fit.state.step, fit.save_point
        yield

    def before_step(self, fit: "FitLoop") -> None:
        if not fit.losses:
            fit.engine.weights.track_changes()

    def after_step(self, fit: "FitLoop", *, updated: bool) -> None:
        if len(fit.losses) == 1:  # A state that cannot be stored is refused now, and not at the first checkpoint.
            for name, owner in fit.hooks.stateful().items():
                _encode_callback_state(name, _state_of(owner), {})

    def at_safe_point(self, fit: "FitLoop", *, last: bool) -> None:
        step = fit.state.step
        unsaved = fit.save_point != self._saved and (fit.losses or step != self._step)
        if unsaved and (last or (step != self._step and step % self.every == 0)):
            fit.session.release()
            fit.session.synchronize()
            with fit.session.meter.watch(enforce=False):
                self._save(fit)
            self._step, self._saved = step, fit.save_point

    def _save(self, fit: "FitLoop") -> None:
        world, consolation = fit.world, "The earlier checkpoints are whole, and the model has its weights."
        with staging(self.folder, "a checkpoint", consolation, world) as place:
            (new := place / "new").mkdir(exist_ok=True)
            files = {name: entry for own in world.gather("the shards", _write(fit, new)) for name, entry in own.items()}
            if world.leads:
                manifest = {"format": FORMAT, "version": VERSION, "run": fit.run_id, "step": fit.state.step}
                manifest |= {"ranks": world.size, "torch": str(torch.__version__), "files": files}
                write_file(new / MANIFEST, [json.dumps(manifest, indent=1).encode()])
                sync_folder(new)
                self._publish(new, fit.run_id, fit.state.step)
        world.gather("a whole checkpoint")

    def _publish(self, new: Path, run_id: str, step: int) -> None:
        """Checkpoints of another run, or from after the step that this one has resumed from, are never deleted."""
        folder, before = self.folder, _numbered(self.folder)
        ours = [path for path, (at, _) in before.items() if at <= self._step and _manifest(path).get("run") == run_id]
        again = max((number + 1 for at, number in before.values() if at == step), default=0)
        new.rename(folder / (f"step-{step:08d}" + f".{again}" * bool(again)))
        if others := [path for path in before if path not in ours]:
            aside = set_aside(folder, others)
            warn(f"{folder} had checkpoints that this run does not go on from. They are now in {aside}.")
        sync_folder(folder)
        earlier = [path for path in reversed(ours) if before[path][0] < step]
        for path in set(ours) - set(earlier if self.keep is None else earlier[: self.keep - 1]):
            path.rename(new.parent / path.name)  # Half of one must never look like a checkpoint.


def _write(fit: "FitLoop", place: Path) -> dict[str, dict[str, int]]:
    """This rank's files, each with its size and checksum. Rank 0 has the model too."""
    tensors: dict[str, Source] = {}
    sections = {
        "state": {key: getattr(fit.state, key) for key in _STATE_KEYS} | {"metrics": storable(fit.state.metrics)},
        "run": fit.state_dict(),
        "schedules": fit.schedules.state_dict(),
        "step_state": fit.engine.checkpoint.step_state.capture(),
        "data": fit.batches.position(),
        "generators": rng.states(fit.session.generators()),
    }
    content, weights = fit.engine.checkpoint.capture(tensors, sections)
    now = {name: _state_of(owner) for name, owner in fit.hooks.stateful().items()}
    for section, states in {"callbacks": now, "callbacks_before_epoch": fit.states_before_epoch}.items():
        content[section] = {name: _encode_callback_state(name, state, tensors) for name, state in states.items()}
    text, tensor_file = _shard_files(fit.world.rank)
    files = {WEIGHTS: write_tensors(place / WEIGHTS, weights)} if fit.world.leads else {}
    files[tensor_file] = write_tensors(place / tensor_file, tensors)
    return files | {text: write_file(place / text, [json.dumps(content, allow_nan=False).encode()])}


def _state_of(owner: Any) -> Any:
    return owner.state_to_store() if isinstance(owner, FitPlugin) else owner.state_dict()


def _encode_callback_state(name: str, state: Any, tensors: dict[str, Source]) -> Any:
    try:
        return encode(state, tensors)
    except Unstorable as error:
        raise TypeError(
            f"The state_dict of {name} holds {error}, which a checkpoint cannot store without running code to load "
            "it. Use tensors, arrays, numbers, strings, and lists or dicts of them."
        ) from None


def _manifest(checkpoint: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((checkpoint / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _shard_files(rank: int) -> tuple[str, str]:
    """A rank's state, and the tensors in it."""
    stem = f"state-{rank}" if rank else "state"
    return f"{stem}.json", f"{stem}.safetensors"


def _numbered(folder: Path) -> dict[Path, tuple[int, int]]:
    """From the oldest to the newest. A step that is saved again gets a second number."""
    found = {path: _NAME.fullmatch(path.name) for path in folder.iterdir() if path.is_dir()}
    numbers = {path: (int(match[1]), int(match[2] or 0)) for path, match in found.items() if match}
    return dict(sorted(numbers.items(), key=lambda pair: pair[1]))


class Checkpoint:
    """One that is whole. Its files stay open for as long as `files` does."""

    def __init__(self, path: Path, engine: Engine, files: ExitStack) -> None:
        def opened(name: str) -> TensorFile:
            return TensorFile(files.enter_context((path / name).open("rb")))

        self.path, self._engine, self._manifest, self.is_accepted = path, engine, _manifest(path), False
        names = map(_shard_files, range(self._manifest["ranks"]))
        shards = [Shard(json.loads((path / text).read_bytes()), opened(tensors)) for text, tensors in names]
        size = sum(listed["bytes"] for name, listed in self._manifest["files"].items() if name != WEIGHTS)
        self.saved = Saved(f"The checkpoint {path}", shards, opened(WEIGHTS), size)
        # A rank that the first run did not have goes on from rank 0's place, with draws of its own.
        is_new = engine.session.world.rank >= len(shards)
        self._own = shards[0 if is_new else engine.session.world.rank]
        self._fresh_draws = rng.states(engine.session.generators()) if is_new else None

    def __getitem__(self, section: str) -> Any:
        return (self._own if section == "data" else self.saved.shards[0])[section]

    def accept(self) -> str:
        """Notes that it suits the trainer, and returns the id of its run."""
        self.is_accepted = True
        return self._manifest["run"]

    def restore_callbacks(self, owners: Mapping[str, Any], section: str) -> None:
        for name, owner in owners.items():
            if name in self._own.content[section]:
                state = decode(self._own.content[section][name], self._own.tensors)
                if isinstance(owner, FitPlugin):
                    owner.adopt_state(self._with_whole_copies(state, section, name))
                else:
                    owner.load_state_dict(state)

    def _with_whole_copies(self, state: Any, section: str, name: str) -> Any:
        """Joins the shards of a weight's copies, unless this run shards the weight in the same way."""
        shards, engine = self.saved.shards, self._engine
        is_alike = len(shards) == engine.session.world.size
        rows = {
            n: count
            for n, count in shards[0].content.get("sharded_rows", {}).items()
            if not (is_alike and engine.weights.is_sharded(n))
        }
        if not rows:
            return state
        each = [dict(trees.tensors(decode(shard.content[section][name], shard.tensors))) for shard in shards]
        parts = {path: [own[path] for own in each] for path in each[0] if path[-1] in rows}
        joined = {
            id(own): torch.cat(parts[path])[: rows[path[-1]]] for path, own in trees.tensors(state) if path in parts
        }
        return trees.map_leaves(lambda leaf: joined.get(id(leaf), leaf), state)

    def restore_own_state(self, owners: Mapping[str, Any]) -> None:
        """What each rank has for itself. The generators come last, since restoring the rest may draw from them."""
        if names := ", ".join(sorted(self._own.content["callbacks"].keys() ^ owners.keys())):
            warn(f"This run or its checkpoint lacks {names}, so that state is not resumed.")
        if "step_state" in self._own.content:
            self._engine.checkpoint.step_state.restore(self._own["step_state"])
        self.restore_callbacks(owners, "callbacks")
        rng.restore(self._engine.session.generators(), self._fresh_draws or self._own["generators"])


@contextmanager
def resuming(engine: Engine, state: State, resume: object) -> Iterator[Checkpoint | None]:
    """Sets the counters at once, for `on_fit_start`, and takes that back if the checkpoint does not suit."""
    path, world, before = None, engine.session.world, dict(vars(state))
    if resume is not None:
        given = checks.as_path("resume=", resume)
        path = world.gather("a checkpoint", _newest_whole(given) if world.leads else None)[0]
        if path is None and world.leads:
            warn(f"There is no checkpoint in {resume}, so training starts afresh.")
    with ExitStack() as files:
        checkpoint = Checkpoint(path, engine, files) if path else None
        try:
            vars(state).update(checkpoint["state"] if checkpoint else {})
            yield checkpoint
        finally:
            if checkpoint and not checkpoint.is_accepted:
                vars(state).update(before)


def _newest_whole(path: Path) -> Path | None:
    """`path` is a folder of checkpoints, or one of them."""
    if not path.exists() and _NAME.fullmatch(path.name):
        raise ValueError(f"There is no checkpoint {path}. Check its name, or pass its folder to take the newest.")
    if not path.exists():
        return None
    if not path.is_dir():
        raise ValueError(f"{path} is a file, not a lean_trainer checkpoint. Pass the folder of SaveCheckpoints.")
    is_one = (path / MANIFEST).exists() or _NAME.fullmatch(path.name)
    faults: list[str] = []
    for candidate in [path] if is_one else reversed(_numbered(path)):
        if not (fault := _fault_of(candidate)):
            if faults:
                warn(f"{'. '.join(faults)}. Resuming from the one before, {candidate.name}.")
            return candidate
        faults.append(f"The checkpoint {candidate} is damaged: {fault}")
    if faults:
        remedy = "Restore a copy, or leave resume= out to start anew."
        raise ValueError(f"{'. '.join(faults)}. There is no whole one. {remedy}")
    if foreign := sorted(entry.name for entry in path.iterdir() if _FOREIGN_NAME.fullmatch(entry.name)):
        raise ValueError(
            f"{path} has {foreign[0]}, which is not a lean_trainer checkpoint. resume= takes what SaveCheckpoints "
            "wrote. Load other weights into the model yourself, and leave resume= out."
        )
    return None


def _fault_of(checkpoint: Path) -> str:
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
    except FileNotFoundError:
        return f"{MANIFEST} is missing, so it may not be lean_trainer's"
    except ValueError:
        return f"{MANIFEST} is truncated or corrupt"
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        return f"its {MANIFEST} is not that of a lean_trainer checkpoint"
    if isinstance(manifest.get("version"), int) and manifest["version"] > VERSION:
        raise ValueError(
            f"The checkpoint {checkpoint} has format version {manifest['version']}, which is newer than the "
            f"{VERSION} that this release reads. Upgrade lean_trainer."
        )
    try:
        for name in (WEIGHTS, *(name for rank in range(manifest["ranks"]) for name in _shard_files(rank))):
            listed, file = manifest["files"][name], checkpoint / name
            if not file.is_file():
                return f"{name} is missing"
            if (size := file.stat().st_size) != listed["bytes"]:
                harm = "truncated" if size < listed["bytes"] else "corrupt"
                return f"{name} is {harm} ({size} of {listed['bytes']} bytes)"
            if checksum_of(file) != listed["crc32"]:
                return f"{name} is corrupt (its checksum differs)"
    except (KeyError, TypeError):
        return f"{MANIFEST} is corrupt"
    return ""
