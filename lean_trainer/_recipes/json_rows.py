"""The records of JSON Lines or JSON: objects one after another, on a line each or not, or in one array."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from lean_trainer._recipes.errors import BadArgument, shown
from lean_trainer._recipes.files import TextFile
from lean_trainer._recipes.rows import LONGEST_ROW, Column, Table, index_of, too_long

#: What may stand between records: separators, the brackets of the array, and lines of comment.
_BETWEEN = re.compile(r"(?:[\s,\x1e\]]+|\[(?=\s*[{\]])|(?:#|//).*\n)*")
_EXAMPLE = '{"text": "..."}'
#: At the end of a block, this may be the start of a word, a number, an escape, a comment or the array.
_UNFINISHED = re.compile(r"(?:.{0,16}|(?:#|//).*|\[\s*)\Z")


def read_json(file: TextFile, columns: Sequence[Column]) -> Table:
    table, names, keys = Table(file.path, range(len(columns))), None, []
    for line, record in _records(file):
        if not isinstance(record, dict):
            raise BadArgument(f"{file.path}, line {line} is {shown(record)}. Write an object, such as {_EXAMPLE}.")
        if names != (names := list(record)):
            keys = [names[index_of(f"{file.path}, line {line}", "field", column, names)] for column in columns]
        table.rows.append(tuple(map(record.get, keys)))
        table.lines.append(line)
    return table


def _records(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each with its line. An array may be one line of any length, so the file is not taken by lines."""
    decode, blocks = json.JSONDecoder(strict=False).raw_decode, file.blocks()
    text, start, end, line, is_whole = "", 0, 0, 1, False
    while True:
        following = _BETWEEN.match(text, end).end()  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            record, end = decode(text, start)
        except json.JSONDecodeError as error:
            if is_whole and start == len(text):
                return
            if is_whole or not (error.msg.startswith("Unterminated") or _UNFINISHED.match(text, error.pos)):
                raise _not_json(file, line, error.msg.removesuffix(" at")) from None
            if len(text) - start > LONGEST_ROW:
                raise too_long(file.path, line) from None
        except (ValueError, RecursionError):
            raise _not_json(file, line, "it is nested too deeply, or a number is too long") from None
        else:
            if end - start > LONGEST_ROW:
                raise too_long(file.path, line)
            yield line, record
            continue
        # The text doubles, so that a long record is parsed only a few times.
        text, start, end = text[start:], 0, 0
        enough = min(2 * len(text), LONGEST_ROW)
        while len(text) <= enough and not is_whole:
            block = next(blocks, None)
            text, is_whole = text + (block or "\n"), block is None


def _not_json(file: TextFile, line: int, cause: str) -> BadArgument:
    return BadArgument(f"{file.path}, line {line} is not JSON ({cause}). Write one object a line, such as {_EXAMPLE}.")
