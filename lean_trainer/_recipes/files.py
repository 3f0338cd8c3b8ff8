"""The one place where a user's file becomes text."""

import codecs
import io
import itertools
import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import charset_normalizer

from lean_trainer._recipes.errors import BadArgument, missing, shown

_BLOCK, _SECTOR = 2**18, 512
_NO_TEXT = (b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"PAR1\x15", b"%PDF-")
_NAME_ENCODING = ", or name its encoding, such as data.encoding=cp1252 or cp1251"


@dataclass
class TextFile:
    """An open file that can be read more than once, a block at a time."""

    path: Path
    raw: IO[bytes]
    encoding: str

    def decoded(self, errors: str = "strict") -> Iterator[str]:
        self.raw.seek(0)
        return codecs.iterdecode(iter(lambda: self.raw.read(_BLOCK), b""), self.encoding, errors)

    def blocks(self) -> Iterator[str]:
        """With "\\n" for every line end."""
        newlines, rest = io.IncrementalNewlineDecoder(None, translate=True), ""
        for block in itertools.chain(self.decoded(), [""]):
            # Joined files have a byte-order mark in the middle, and some exports are padded with zero bytes.
            text = (rest + block).replace("\ufeff", "").replace("\0", "")
            if "\r" in text:
                text = text.replace("\r\r\n", "\n")  # Python's csv module writes this on Windows.
            # The next block may complete a line end, and a file from DOS ends with marks that fill its last sector.
            end = max(len(text.rstrip("\r\x1a")), len(text) - _SECTOR) if block else len(text.rstrip("\x1a"))
            rest = text[end:]
            if text := newlines.decode(text[:end], final=not block):
                yield text


def read_text(path: Path, *, limit: int | None = None) -> str:
    with _open_text(path, None, limit, "") as file:
        return "".join(file.blocks())


def read_data(path: Path, encoding: str | None) -> str:
    with open_data(path, encoding) as file:
        return "".join(file.blocks())


@contextmanager
def open_data(path: Path, encoding: str | None) -> Iterator[TextFile]:
    with _open_text(path, encoding, None, _NAME_ENCODING) as file:
        if all(map(str.isspace, file.blocks())):
            raise BadArgument(f"{path} is empty. Name a file with data in it.")
        yield file


@contextmanager
def _open_text(path: Path, encoding: str | None, limit: int | None, remedy: str) -> Iterator[TextFile]:
    if path.is_dir():
        raise BadArgument(f"{path} is a folder. Name a file.")
    with ExitStack() as stack:
        try:
            raw: IO[bytes] = stack.enter_context(path.open("rb"))
        except (FileNotFoundError, ValueError):
            raise BadArgument(missing(path, "file")) from None
        except OSError as error:
            raise BadArgument(f"Cannot read {path}: {error.strerror}. Mend that, or name another file.") from None
        if limit is not None:
            raw = io.BytesIO(content := raw.read(limit + 1))
            if len(content) > limit:
                problem = f"{path} is larger than the limit of {limit // 1000} kB"
                raise BadArgument(f"{problem}. Keep data in a file of its own.")
        elif not raw.seekable():
            pipe, raw = raw, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, raw)
            raw.seek(0)
        yield _as_text(path, raw, encoding, remedy)


def _as_text(path: Path, raw: IO[bytes], named: str | None, remedy: str) -> TextFile:
    head = raw.read(_BLOCK)
    if head.startswith(_NO_TEXT):
        raise BadArgument(f"{path} is a workbook, a document or an archive. Unpack it, or save it as CSV or text.")
    unicode = json.detect_encoding(head)
    try:
        "".encode(named or unicode)
    except (LookupError, ValueError):
        raise BadArgument(f"There is no encoding {named!r}. Name one such as cp1252.", "encoding") from None
    # The name "utf-16" leaves the byte order open.
    file = TextFile(path, raw, named if named and not unicode.startswith(codecs.lookup(named).name) else unicode)
    start = head.decode(file.encoding, "replace").rstrip("\0")
    if start.count("\0") > len(start) // 10 or (head and not start):
        raise BadArgument(f"{path} is not a text file: it is full of zero bytes. Save it as UTF-8{remedy}.")
    # The detector is not asked about valid Unicode, since it takes some short tables in UTF-8 for cp1252.
    if not (failure := _first_error(file)):
        return file
    line, error = failure
    problem, guess = f"{path}, line {line} is not {file.encoding.upper()} text", None
    if not named and unicode == "utf-8" and not _is_damaged_utf8(file):
        # Offered more code pages, it garbles Western tables. At its usual threshold it refuses some with "°" or "½".
        lines = _foreign_lines(error.object)
        guess = charset_normalizer.from_bytes(lines, cp_isolation=["cp1252"], threshold=0.5).best()
    if not guess or _first_error(file := TextFile(path, raw, guess.encoding)):
        raise BadArgument(f"{problem}. Save it as UTF-8{remedy}.")
    sample = shown(error.object[max(0, error.start - 15) : error.start + 30].decode(file.encoding, "replace").strip())
    problem += f", so the file is read as Windows-1252: {sample}"
    warnings.warn(f"{problem}. If that is wrong, save it as UTF-8{remedy}.", stacklevel=2)
    return file


def _first_error(file: TextFile) -> tuple[int, UnicodeDecodeError] | None:
    """The first line that cannot be decoded, and the error, which has the block around it."""
    line = 1
    try:
        for block in file.decoded():
            line += block.count("\n")
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(file.encoding, "replace").count("\n"), error
    except UnicodeError as error:  # Such as UTF-16 without its byte-order mark.
        return line, UnicodeDecodeError(file.encoding, b"", 0, 0, str(error))
    return None


def _foreign_lines(block: bytes) -> bytes:
    """The lines with a run of non-ASCII bytes, which the detector would overlook among many ASCII ones.

    Without such lines it is the whole block: given only a line such as "päivää", the detector refuses it.
    """
    return b"\n".join(filter(re.compile(rb"[\x80-\xff]{4}").search, block.splitlines())) or block


def _is_damaged_utf8(file: TextFile) -> bool:
    """UTF-8 with a few stray bytes. A code page would garble it, while the warning's sample looks right."""
    beyond_ascii = broken = 0
    for block in file.decoded("replace"):
        beyond_ascii += len(block) - len(block.encode("ascii", "ignore"))
        broken += block.count("\ufffd")
    return beyond_ascii >= 1.2 * broken
