"""Has PostgreSQL prepare each `Statement` once for a connection. Planning is most of what ours cost it."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from secrets import token_hex
from typing import Any
from weakref import WeakKeyDictionary

from psycopg2 import OperationalError, extensions
from psycopg2.errors import FeatureNotSupported

from dstackd.core.statements import Statement

# A slow statement gains little from a kept plan, and may be slow because the table has outgrown it.
SLOW_SECONDS = 0.05
# PostgreSQL plans anew only after an ANALYZE, which may come a minute after a burst has filled a table.
CALLS_PER_PLANNING = 2000
_ROWS_AT_ONCE = 200


@dataclass
class _Plan:
    name: str
    is_prepared: bool = False
    is_suspect: bool = False


class _Session:
    def __init__(self) -> None:
        self.calls = 0
        self._plans: dict[Statement, _Plan] = {}

    def plan_of(self, statement: Statement) -> _Plan:
        """Its name is random, so that a pooler that mixes sessions up gets errors, and not wrong answers."""
        if statement not in self._plans:
            self._plans[statement] = _Plan(f"dstackd_{token_hex(8)}")
        return self._plans[statement]


_sessions: WeakKeyDictionary[extensions.connection, _Session] = WeakKeyDictionary()


class PlanKeepingCursor(extensions.cursor):  # type: ignore[misc]  # It has no stubs.
    _asked: tuple[Statement, Sequence[Any]] | None = None

    @property
    def query(self) -> Any:
        """What Django logs: the SQL itself, and not its plan's name."""
        return self.mogrify(*self._asked) if self._asked else super().query

    def execute(self, query: Any, vars: Any = None) -> None:
        self._asked = None
        if isinstance(query, Statement):
            self._execute_kept(query, [vars])
        else:
            super().execute(query, vars)

    def executemany(self, query: Any, vars_list: Iterable[Any]) -> None:
        self._asked = None
        if not isinstance(query, Statement):
            super().executemany(query, vars_list)
            return
        rows = list(vars_list)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            self._execute_kept(query, rows[start : start + _ROWS_AT_ONCE])

    def _execute_kept(self, statement: Statement, rows: Sequence[Sequence[Any]]) -> None:
        """All rows in one round trip."""
        self._asked = statement, rows[0]
        session = _sessions.get(self.connection) or _sessions.setdefault(self.connection, _Session())
        session.calls += 1
        if session.calls % CALLS_PER_PLANNING == 0:
            super().execute("DISCARD PLANS")
        self._prepare(plan := session.plan_of(statement), statement, rows[0])
        marks = ", ".join(["%s"] * len(statement.blanks))
        call = f"EXECUTE {plan.name}({marks});" if marks else f"EXECUTE {plan.name};"
        values = [row[position] for row in rows for position in statement.blanks]
        started_at = time.monotonic()
        try:
            super().execute(call * len(rows), values)
        except FeatureNotSupported as error:
            # A migration has changed a column's type. All callers know how to go on from a lost connection.
            self.connection.close()
            raise OperationalError(f"the connection is older than the schema: {error}") from error
        plan.is_suspect = time.monotonic() - started_at > SLOW_SECONDS

    def _prepare(self, plan: _Plan, statement: Statement, row: Sequence[Any]) -> None:
        """Neither command is undone by a rollback."""
        if plan.is_suspect:
            super().execute(f"DEALLOCATE {plan.name}")
            plan.is_prepared = plan.is_suspect = False
        if not plan.is_prepared:
            parameters = list(row)
            for number, position in enumerate(statement.blanks, start=1):
                parameters[position] = extensions.AsIs(f"${number}")
            super().execute(f"PREPARE {plan.name} AS {statement}", parameters)
            plan.is_prepared = True
