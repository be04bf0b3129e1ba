"""Vast.ai's answers, and its language of filters."""

import json
import operator

from tests.standins.clouds.base import Response

OPERATORS = {
    "eq": operator.eq,
    "neq": operator.ne,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "in": lambda value, values: value in values,
    "notin": lambda value, values: value not in values,
}


class Refusal(Exception):
    def __init__(self, status, error, msg):
        self.response = answer({"success": False, "error": error, "msg": msg}, status)


def answer(body, status=200, headers=None):
    return Response(
        status, json.dumps(body).encode(), {"Content-Type": "application/json", **(headers or {})}
    )


def require(condition, msg, error="invalid_args"):
    if not condition:
        raise Refusal(400, error, msg)


def select(rows, filters, columns, read=dict.get):
    for column, tests in filters.items():
        is_valid = column in columns and isinstance(tests, dict) and tests.keys() <= OPERATORS.keys()
        require(is_valid, f"{column} is not a valid search key", "invalid_request")
    tests = [(column, OPERATORS[op], value) for column, each in filters.items() for op, value in each.items()]
    return [
        row
        for row in rows
        if all(
            read(row, column) is not None and holds(read(row, column), value)
            for column, holds, value in tests
        )
    ]
