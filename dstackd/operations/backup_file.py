"""A backup's file: lines of JSON in gzip, whose checksum shows any damage.

A header; for each table its name and columns, its rows and a null; and a summary.
"""

import gzip
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from dstackd.core.encryption import key_id, key_of
from dstackd.core.errors import Refused
from dstackd.operations.ciphertexts import PREFIX
from dstackd.operations.schema import Migration
from dstackd.operations.snapshots import Snapshot, Table

FORMAT = 1
_START = b'{"dstackd_backup":'


@dataclass(frozen=True)
class Contents:
    release: str
    taken_at: datetime
    migrations: list[Migration]
    row_count: int
    key_ids: list[str]  # Of the keys that its ciphertexts need.
    unreadable_count: int = 0  # Ciphertexts of yet another key, which the backup was not given.


def write_backup(file: IO[bytes], snapshot: Snapshot, keys: Sequence[str], *, now: datetime) -> Contents:
    header = {"release": version("dstackd"), "taken_at": now.isoformat(), "migrations": snapshot.migrations}
    count, needed = 0, Counter[str | None]()
    with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as stream:

        def write(value: object) -> None:
            stream.write(json.dumps(value, separators=(",", ":")).encode() + b"\n")

        write({"dstackd_backup": FORMAT} | header)
        for table in snapshot.tables:
            write({"table": table.name, "columns": table.columns})
            secret = [index for index, column in enumerate(table.columns) if column.startswith(PREFIX)]
            for row in table.rows:
                write(row)
                needed.update(key_of(str(row[index]), keys) for index in secret if row[index])
                count += 1
            write(None)
        key_ids = [key_id(key) for key in keys if key in needed]
        summary = {"row_count": count, "key_ids": key_ids, "unreadable_count": needed[None]}
        write(summary)
    return _contents(header, summary)


def is_backup(path: Path) -> bool:
    try:
        with gzip.open(path) as stream:
            return stream.read(len(_START)) == _START
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return False


def check_backup(path: Path) -> Contents:
    """Read all of it, and refuse it unless it is whole."""
    if not is_backup(path):
        raise Refused("it is not a file that `dstackd backup` wrote, or its start is damaged.")
    with _lines(path) as lines:
        header = json.loads(last := next(lines))
        if header["dstackd_backup"] != FORMAT:
            raise Refused(f"it is from the newer release {header['release']}. Upgrade dstackd.")
        for line in lines:
            last = line
        return _contents(header, json.loads(last))


@contextmanager
def read_backup(path: Path, contents: Contents) -> Iterator[Snapshot]:
    def tables(values: Iterator[Any]) -> Iterator[Table]:
        for value in values:
            if "table" in value:
                yield Table(value["table"], value["columns"], iter(values.__next__, None))

    with gzip.open(path) as lines:
        yield Snapshot(contents.migrations, tables(map(json.loads, lines)))


@contextmanager
def _lines(path: Path) -> Iterator[Iterator[bytes]]:
    try:
        with gzip.open(path) as stream:
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, KeyError, TypeError):
        raise Refused("it is damaged or cut short. Use another copy, or an earlier backup.") from None


def _contents(header: dict[str, Any], summary: dict[str, Any]) -> Contents:
    migrations = [(app, name) for app, name in header["migrations"]]
    return Contents(header["release"], datetime.fromisoformat(header["taken_at"]), migrations, **summary)
