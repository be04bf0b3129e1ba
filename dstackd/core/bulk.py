from collections import defaultdict
from collections.abc import Mapping, Set
from itertools import chain
from typing import TypeVar

from django.db import connection
from django.db.models import Model, QuerySet
from django.db.models.expressions import RawSQL
from django.db.models.functions import Cast

Row = TypeVar("Row", bound=Model)

_BATCH_SIZE = 200  # A CASE is searched for each row, so its cost grows with the square.


def update_rows(table: QuerySet[Row], changed_fields: Mapping[Row, Set[str]]) -> int:
    """Write each row's changed fields, and no others, in few queries. Return how many rows matched.

    Unlike `bulk_update`, it writes a value that all rows share as a plain value, which is the usual case.
    """
    alike: defaultdict[frozenset[str], list[Row]] = defaultdict(list)
    for row, names in changed_fields.items():
        alike[frozenset(names)].append(row)
    matched = 0
    for names, rows in alike.items():
        for batch in (rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE)):
            values = {name: _new_value(batch, name) for name in sorted(names)}
            matched += table.filter(pk__in=[row.pk for row in batch]).update(**values)
    return matched


def _new_value(rows: list[Row], name: str) -> object:
    field = next(field for field in rows[0]._meta.fields if name in (field.name, field.attname))
    values = [getattr(row, field.attname) for row in rows]
    # By their text, since Python takes the JSON values 1 and true for equal.
    if len(set(map(repr, values))) == 1:
        return values[0]
    # Plain SQL, since the ORM takes twenty times as long to compile a `When` as the database to run it.
    key = rows[0]._meta.pk
    pairs = (
        (key.get_db_prep_value(row.pk, connection), field.get_db_prep_save(value, connection))
        for row, value in zip(rows, values, strict=True)
    )
    column = connection.ops.quote_name(str(key.column))
    choice = RawSQL(f"CASE {column}{' WHEN %s THEN %s' * len(rows)} END", [*chain(*pairs)], field)
    return Cast(choice, field) if connection.features.requires_casted_case_in_updates else choice
