"""Tells the user's own code from that of libraries."""

import sys
import sysconfig
from functools import cache
from pathlib import PurePath
from typing import Any, Literal

Origin = Literal["ours", "python", "library", "user"]


@cache
def origin_of(module_name: str | None) -> Origin:
    package = (module_name or "").partition(".")[0]
    if package == __name__.partition(".")[0]:
        return "ours"
    module = sys.modules.get(package) if package != "__main__" else None
    found = vars(module) if module else {}
    file = found.get("__file__") or next(iter(found.get("__path__", ())), None)
    if file and {"site-packages", "dist-packages"} & set(PurePath(file).parts):
        return "library"
    if package in sys.stdlib_module_names and (not file or file.startswith(sysconfig.get_path("stdlib"))):
        return "python"
    return "library" if package == "torch" else "user"


def is_ours(function: Any) -> bool:
    """Whether it is one of this package's own patches or hooks."""
    function = getattr(function, "func", function)
    return origin_of(getattr(function, "__module__", None)) == "ours"
