"""Named columns of a CSV or JSON Lines file, as people save them."""

from collections.abc import Sequence
from pathlib import Path

from lean_trainer._recipes.csv_rows import read_csv
from lean_trainer._recipes.errors import BadArgument
from lean_trainer._recipes.files import open_data
from lean_trainer._recipes.json_rows import read_json
from lean_trainer._recipes.rows import Column, Table

JSON_SUFFIXES, CSV_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")


def read_table(path: Path, columns: Sequence[Column], encoding: str | None = None) -> Table:
    with open_data(path, encoding) as file:
        suffix, start = path.suffix.lower(), next(filter(None, map(str.lstrip, file.blocks())))
        is_json = suffix in JSON_SUFFIXES or (suffix not in CSV_SUFFIXES and start[0] == "{")
        table = (read_json if is_json else read_csv)(file, columns)
    if not table.rows:
        raise BadArgument(f"{path} has no rows of data. Add some, or name another file.")
    return table
