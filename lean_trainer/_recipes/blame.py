"""Turns an exception into a short message at a key of the recipe, with the lines of the user's code that led to it."""

import inspect
import re
import site
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lean_trainer._core.errors import BudgetError
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._recipes.errors import BadArgument, RecipeError, closest, missing
from lean_trainer._recipes.recipe import Key, Recipe, walk

_PACKAGE = Path(__file__).resolve().parents[1]
_MAX_FRAMES, _LONGEST_CAUSE = 8, 1000
#: Where the library raises one of these, its message is written for the user.
_FOR_USERS = (ValueError, TypeError, OSError, FloatingPointError, RuntimeError)
#: The key that a message of the library is about, by a word in it.
_KEYS = {"strategy": "strategies", "checkpoint": "resume", "warmup": "scheduler", "option of": "optimizer"}
_TO_VALIDATE = "Call fit(loader, val_loader)", "Add val_loader to the recipe, or let its data give a validation part"


@contextmanager
def blaming(recipe: Recipe, key: Key = ()) -> Iterator[None]:
    """Without a key, the message may tell which one it is about."""
    try:
        yield
    except (RecipeError, BrokenPipeError):
        raise
    except BudgetError as error:
        enough = format_bytes(error.minimum_bytes, round_up=True).replace(" ", "")
        raise recipe.error(("budget",), f"{error}\nTo take that budget, add budget={enough} to the command.") from error
    except BadArgument as error:
        text = str(error).rpartition("BadArgument: ")[2].strip()  # A loader's worker puts its traceback before it.
        raise recipe.error((*key, error.argument) if key and error.argument else key, text) from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        text = error.strerror if isinstance(error, OSError) and error.strerror and not error.filename else str(error)
        raised_by_us = _is_ours(frames[-1].filename) and (frames[-1].line or "").startswith("raise")
        if raised_by_us and isinstance(error, _FOR_USERS):
            raise recipe.error(key or _key_in(recipe, text), text.replace(*_TO_VALIDATE)) from error
        if known := _misspelt_argument(recipe, error) or _missing_file(recipe, error):
            raise known from error
        lines = "".join(traceback.format_list([frame for frame in frames if _is_users(frame.filename)][-_MAX_FRAMES:]))
        cause = f"{type(error).__name__}: {text.strip()[:_LONGEST_CAUSE]}"
        raise recipe.error(key, f"{cause}\n{lines}Add --traceback to see every call.") from error


def _misspelt_argument(recipe: Recipe, error: Exception) -> RecipeError | None:
    """A target that passes **options on shows only when it is called that it does not know one."""
    found = re.match(r"(\S+) got an unexpected keyword argument '(\w+)'", str(error))
    places = [key for key, _ in walk(recipe.tree) if found and len(key) > 1 and key[-1] == found[2]]
    if not (isinstance(error, TypeError) and found and len(places) == 1):
        return None
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    names = [name for code in codes if not _is_ours(code.co_filename) for name in inspect.getargs(code).args]
    hint = f"Did you mean {close!r}?" if (close := closest(found[2], names)) else "Check its name, or remove it."
    return recipe.error(places[0], f"{found[1]} takes no argument {found[2]!r}. {hint}")


def _missing_file(recipe: Recipe, error: Exception) -> RecipeError | None:
    """A file that the recipe names is the recipe's fault, whoever opens it."""
    if not isinstance(error, FileNotFoundError) or not isinstance(error.filename, str | Path):
        return None
    path = Path(error.filename)
    named = (key for key, value in walk(recipe.tree) if isinstance(value, str) and Path(value) == path)
    return next((recipe.error(key, missing(path, "file")) for key in named), None)


def _is_ours(filename: str) -> bool:
    return Path(filename).resolve().is_relative_to(_PACKAGE)


def _is_users(filename: str) -> bool:
    path, installed = Path(filename).resolve(), [sysconfig.get_path("stdlib"), *site.getsitepackages()]
    foreign = "site-packages" in path.parts or any(path.is_relative_to(Path(each).resolve()) for each in installed)
    return not (filename.startswith("<") or foreign or _is_ours(filename)) and path.is_file()


def _key_in(recipe: Recipe, message: str) -> Key:
    """The key whose value the message calls unknown, or else the first that it names."""
    if unknown := re.match(r"Unknown [^']*'([^']*)'", message):
        for key, value in walk({name: part for name, part in recipe.tree.items() if name not in ("model", "data")}):
            if key and unknown[1] in (key[-1], value.strip().lower() if isinstance(value, str) else None):
                return key
    named = re.findall(rf"\b(\w+)=|\b({'|'.join(_KEYS)})\b", message)
    return next(((name,) for word, kind in named if (name := _KEYS.get(word or kind, word)) in recipe.tree), ())
