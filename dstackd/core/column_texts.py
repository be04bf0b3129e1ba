"""Columns as text. Over thousands of rows, making the rows and parsing their values is most of the cost."""

from typing import Any

from django.db.models import Aggregate, TextField
from django.db.models.functions import Cast


def as_text(column: str) -> Cast:
    return Cast(column, TextField())


def joined_sql(column: str, vendor: str) -> str:
    """All of a column's values in one text, apart by spaces and in no order. NULL if there are none."""
    return f"{'GROUP_CONCAT' if vendor == 'sqlite' else 'STRING_AGG'}(CAST({column} AS TEXT), ' ')"


class Joined(Aggregate):
    """`joined_sql`, for the ORM."""

    output_field = TextField()

    def as_sql(self, compiler: Any, connection: Any, *arguments: Any, **context: Any) -> Any:
        context["template"] = joined_sql("%(expressions)s", connection.vendor)
        return super().as_sql(compiler, connection, *arguments, **context)
