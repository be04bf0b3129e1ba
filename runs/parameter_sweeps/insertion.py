"""Many new rows, in a short transaction."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Model

_BATCH_SIZE = 250

Statement = tuple[str, list[Any]]


def prepare_inserts(rows: Sequence[Model]) -> Iterator[Statement]:
    """For rows of one model. `bulk_create` would do this, most of its work, under SQLite's one lock."""
    if not rows:
        return
    meta, connection = rows[0]._meta, connections[DEFAULT_DB_ALIAS]
    fields = [field for field in meta.fields if field is not meta.auto_field]
    columns = ", ".join(connection.ops.quote_name(str(field.column)) for field in fields)
    placeholders = f"({', '.join(['%s'] * len(fields))})"
    for batch in (rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE)):
        yield (
            f"INSERT INTO {meta.db_table} ({columns}) VALUES {', '.join([placeholders] * len(batch))}",
            [
                field.get_db_prep_save(getattr(row, field.attname), connection)
                for row in batch
                for field in fields
            ],
        )


def execute(statements: Sequence[Statement]) -> None:
    with connections[DEFAULT_DB_ALIAS].cursor() as cursor:
        for sql, parameters in statements:
            cursor.execute(sql, parameters)
