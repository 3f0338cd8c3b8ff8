"""The one place where a user's file becomes text."""

import json
import os
import re
import warnings
from pathlib import Path

from lean_trainer._recipes.errors import BadArgument, closest, shown


def missing(path: Path, what: str) -> str:
    try:
        close = closest(path.name, os.listdir(path.parent))
    except (OSError, ValueError):
        close = None
    hint = f"Did you mean {str(path.parent / close)!r}?" if close else "Check the path."
    start = "" if path.is_absolute() else f" in {Path.cwd()}"
    return f"There is no {what} {str(path)!r}{start}. {hint}"


def read_text(path: Path, *, encoding: str | None = None, limit: int | None = None, remedy: str = "") -> str:
    """Unicode, or Windows' Western code page, with "\\n" for every line end. Another code page must be named."""
    if path.is_dir():
        raise BadArgument(f"{path} is a folder. Name a file.")
    try:
        with path.open("rb") as file:
            raw = file.read(-1 if limit is None else limit + 1)
    except (FileNotFoundError, ValueError):
        raise BadArgument(missing(path, "file")) from None
    except OSError as error:
        raise BadArgument(f"Cannot read {path}: {error.strerror}. Mend that, or name another file.") from None
    if limit is not None and len(raw) > limit:
        raise BadArgument(f"{path} is larger than the limit of {limit // 1000} kB. Keep data in a file of its own.")
    if raw.startswith((b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"PAR1\x15", b"%PDF-")):
        raise BadArgument(f"{path} is a workbook, a document or an archive. Unpack it, or save it as CSV or text.")
    named, encoding = encoding, encoding or json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except LookupError:
        raise BadArgument(f"There is no encoding {encoding!r}. Name one such as cp1252.", "encoding") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        problem = f"{path}, line {line} is not {encoding.upper()} text"
        if named or encoding != "utf-8" or not _looks_western(raw):
            raise BadArgument(f"{problem}. Save it as UTF-8{remedy}.") from None
        text = raw.decode("cp1252")
        sample = shown(text[max(0, error.start - 15) : error.start + 15].strip())
        warnings.warn(
            f"{problem}, so the file is read as Windows-1252: {sample}. If that is wrong, save it as UTF-8{remedy}.",
            stacklevel=2,
        )
    # Files that were joined have a byte-order mark in the middle, and those from DOS have an end mark.
    text = text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\0\x1a")
    if text.count("\0") > len(text) // 10:  # A few are the padding of an export.
        raise BadArgument(f"{path} is not a text file: it is full of zero bytes. Save it as UTF-8{remedy}.")
    return text.replace("\0", "")


def _looks_western(raw: bytes) -> bool:
    """Its accents stand among plain letters, where other scripts fill whole words, and it is not damaged UTF-8.

    A detector would choose among many code pages, and a short table gives it too little to go on.
    """
    if re.search(rb"[\x00-\x08\x81\x8d\x8f\x90\x9d]", raw.rstrip(b"\0")):
        return False
    high = len(raw) - len(raw.decode("ascii", "ignore"))
    in_utf8 = high - (len(raw) - len(raw.decode("utf-8", "ignore").encode()))
    in_words = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", raw)))
    return in_utf8 + in_words < high / 5
