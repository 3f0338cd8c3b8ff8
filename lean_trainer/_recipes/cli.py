"""The `lean-trainer` command. It imports torch only when a recipe has been read and checked."""

import argparse
import io
import os
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lean_trainer._recipes.errors import RecipeError, concealed, suggestion
from lean_trainer._recipes.shipped import SUFFIXES, shipped, shipped_as

_PROGRAM = "lean-trainer"
_EXAMPLES = """examples:
  lean-trainer run quickstart
  lean-trainer plan quickstart budget=30MB --html memory.html
  lean-trainer run causal_lm data.path=notes.txt budget=12GB
  lean-trainer cp causal_lm mine.yaml

A recipe's _target_ runs code, so run only those that you trust."""
_COMMANDS = {
    "run": "train as a recipe says",
    "plan": "print a recipe's plan and memory report, and train nothing",
    "ls": "list the shipped recipes",
    "cp": "copy a shipped recipe, to edit it",
}
_GRACE_SECONDS = 5


def _parser() -> argparse.ArgumentParser:
    about = "Train a PyTorch model inside a memory budget, as fast as it can run there."
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(_PROGRAM, description=about, epilog=_EXAMPLES, formatter_class=layout)
    parser.add_argument("--version", action="store_true", help="print the version")
    group = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands = {
        name: group.add_parser(name, help=text, description=f"{text.capitalize()}.", allow_abbrev=False)
        for name, text in _COMMANDS.items()
    }
    for command in (commands["run"], commands["plan"]):
        command.add_argument("recipe", metavar="RECIPE", help="a YAML file, or the name of a shipped recipe")
        command.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as data.batch_size=8")
        command.add_argument("--html", metavar="PATH", type=_path, help="write the memory report as a page")
        command.add_argument("--traceback", action="store_true", help="show every call that led to an error")
    commands["plan"].add_argument("--prices", action="store_true", help="also search other budgets, for their speed")
    commands["cp"].add_argument("recipe", metavar="RECIPE", help="the name of a shipped recipe")
    commands["cp"].add_argument("to", metavar="DESTINATION", nargs="?", default=".", help="a file or a folder")
    commands["cp"].add_argument("-f", "--force", action="store_true", help="replace a file that is there")
    return parser


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    if words and not words[0].startswith("-") and words[0] not in _COMMANDS:
        is_recipe = shipped_as(words[0]) or words[0].endswith(SUFFIXES)
        hint = f"Did you mean `{_PROGRAM} run {words[0]}`?" if is_recipe else suggestion(words[0], _COMMANDS)
        parser.error(f"There is no command {words[0]!r}. {hint}")
    arguments, rest = parser.parse_known_args(words)
    for word in rest:  # argparse leaves over what follows an option.
        if not hasattr(arguments, "overrides"):
            parser.error(f"{word} is one argument too many. Put quotes around a path with spaces.")
        if word.startswith("-"):
            name = word.lstrip("-").partition("=")[0].replace("-", "_")
            parser.error(f"There is no option {word}. To set a key of the recipe, write {name}=VALUE.")
        arguments.overrides = [*arguments.overrides, word]
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")  # A Windows pipe cannot show every name.
    parser = _parser()
    arguments = _parse(parser, list(sys.argv[1:] if argv is None else argv))
    try:
        if arguments.version:
            print(_PROGRAM, _version())
        elif arguments.command is None:
            parser.print_help()
        elif arguments.command == "ls":
            _list()
        else:
            (_copy if arguments.command == "cp" else _launch)(arguments)
        sys.stdout.flush()
    except RecipeError as error:
        if not _is_main():  # Rank 0 usually has the same error, and the launcher then ends this process first.
            time.sleep(_GRACE_SECONDS)
        if getattr(arguments, "traceback", False):
            calls = "".join(traceback.format_exception(error.__cause__ or error))
            print(concealed(calls, error.variables), end="", file=sys.stderr)
        print(f"{_PROGRAM}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{_PROGRAM}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python reports it again as it ends.
        return 141
    return 0


def _is_main() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _version() -> str:
    import importlib.metadata

    installed = importlib.metadata.distributions(name=_PROGRAM)
    return next((each.version for each in installed), "from a checkout that is not installed")


def _list() -> None:
    width = max(map(len, shipped()), default=0)
    for name, path in shipped().items():
        first_line = path.read_text(encoding="utf-8").partition("\n")[0]
        print(f"{name:<{width}}  {first_line.lstrip('# ')}")


def _copy(arguments: argparse.Namespace) -> None:
    source, target = shipped_as(arguments.recipe), _path(arguments.to)
    if source is None:
        raise RecipeError(f"There is no shipped recipe {arguments.recipe!r}. {suggestion(arguments.recipe, shipped())}")
    if os.path.isdir(target) or arguments.to.endswith(("/", os.sep)):
        target /= source.name
    if os.path.lexists(target) and not arguments.force:
        raise RecipeError(f"{target} already exists. Name another destination, or add --force to replace it.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source.read_bytes())
    except OSError as error:
        raise RecipeError(f"Cannot write {target}: {error.strerror}. Name another destination.") from error
    print(f"Copied {source.stem} to {target}.")


def _launch(arguments: argparse.Namespace) -> None:
    from lean_trainer._recipes.loading import load

    def format_warning(message: Warning | str, *details: Any, **more: Any) -> str:
        text = usual(message, *details, **more) if arguments.traceback else f"{_PROGRAM}: warning: {message}\n"
        return concealed(text, variables)

    variables: dict[str, str] = {}
    usual, warnings.formatwarning = warnings.formatwarning, format_warning
    try:
        with nullcontext() if _is_main() else warnings.catch_warnings(action="ignore"):
            recipe = load(arguments.recipe, arguments.overrides)
            variables |= recipe.variables
            from lean_trainer._recipes.blame import blaming
            from lean_trainer._recipes.launch import Launch

            with blaming(recipe):
                launch = Launch(recipe)
        if arguments.command == "run":
            launch.run(arguments.html)
        else:
            launch.plan(arguments.html, prices=arguments.prices)
    finally:
        warnings.formatwarning = usual
