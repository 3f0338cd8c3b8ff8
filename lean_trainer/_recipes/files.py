"""The one place where a user's file becomes text."""

import codecs
import io
import itertools
import json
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

_BLOCK, _SECTOR, _SAMPLE_LINES = 2**18, 512, 200
_NO_TEXT = (b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"PAR1\x15", b"%PDF-")
_NAME_ENCODING = ", or name its encoding, such as data.encoding=cp1252 or cp1251"


@dataclass
class TextFile:
    """An open file that can be read more than once, a block at a time."""

    path: Path
    raw: IO[bytes]
    encoding: str

    def decoded(self) -> Iterator[str]:
        self.raw.seek(0)
        return codecs.iterdecode(iter(lambda: self.raw.read(_BLOCK), b""), self.encoding)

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
    if not (line := _undecodable_line(file)):
        return file
    problem = f"{path}, line {line} is not {file.encoding.upper()} text"
    sample = b"" if named or unicode != "utf-8" else _lines_beyond_ascii(raw)
    file.encoding = _guess_encoding(sample) or file.encoding
    if _undecodable_line(file):
        raise BadArgument(f"{problem}. Save it as UTF-8{remedy}.")
    first = shown(sample.partition(b"\n")[0].decode(file.encoding, "replace"))
    warnings.warn(
        f"{problem}, so the file is read as Windows-1252: {first}. If that is wrong, save it as UTF-8{remedy}.",
        stacklevel=2,
    )
    return file


def _undecodable_line(file: TextFile) -> int | None:
    line = 1
    try:
        for block in file.decoded():
            line += block.count("\n")
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(file.encoding, "replace").count("\n")
    except UnicodeError:
        return line
    return None


def _lines_beyond_ascii(raw: IO[bytes]) -> bytes:
    """Only these tell one code page from another, and they may start anywhere in a large file."""
    raw.seek(0)
    lines = (line for block in iter(lambda: raw.read(_BLOCK), b"") for line in block.splitlines() if not line.isascii())
    return b"\n".join(itertools.islice(lines, _SAMPLE_LINES))


def _guess_encoding(sample: bytes) -> str | None:
    """Only for a file that is no Unicode: the detector takes some short tables in valid UTF-8 for cp1252.

    Offered more code pages, it garbles Western tables, and at its usual threshold it refuses those with "°" or "½".
    """
    as_utf8 = sample.decode("utf-8", "replace")
    if sum(character > "\x7f" for character in as_utf8) >= 1.2 * as_utf8.count("\ufffd"):
        return None  # So much of it is sound that it is damaged UTF-8, which a code page would garble.
    match = charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"], threshold=0.5).best()
    return match.encoding if match else None
