import pytest
from django.db import DataError, OperationalError, connection, transaction
from django.test.utils import CaptureQueriesContext

from dstackd.core import kept_plans
from dstackd.core.liveness import refresh_connection
from dstackd.core.statements import Statement

pytestmark = pytest.mark.django_db(transaction=True)

WORDS = Statement("SELECT word FROM words WHERE word LIKE %s AND 10 / %s > 0 AND word != %s", blanks=[0, 1])


@pytest.fixture(autouse=True)
def words(monkeypatch):
    monkeypatch.setattr(kept_plans, "SLOW_SECONDS", 3600)
    connection.close()
    ask("CREATE TABLE words (word varchar(8)); INSERT INTO words VALUES ('one'), ('other'), ('100%')")
    yield
    connection.close()
    ask("DROP TABLE words")


def ask(sql, *values):
    with connection.cursor() as cursor:
        cursor.execute(sql, values if values or isinstance(sql, Statement) else None)
        return cursor.fetchall() if cursor.description else None


def plans():
    return ask("SELECT statement, generic_plans + custom_plans FROM pg_prepared_statements")


def test_it_is_prepared_once_with_its_fixed_values_in_the_plan():
    assert ask(WORDS, "o%", 1, "other") == [("one",)]
    assert ask(WORDS, "1%", 1, "other") == [("100%",)]
    [(text, uses)] = plans()
    assert text.endswith("LIKE $1 AND 10 / $2 > 0 AND word != 'other'")
    assert uses == 2


def test_one_that_reads_alike_has_fixed_values_of_its_own():
    assert ask(WORDS, "o%", 1, "other") == [("one",)]
    assert ask(Statement(WORDS, WORDS.blanks), "o%", 1, "one") == [("other",)]


def test_django_logs_the_query_itself():
    with CaptureQueriesContext(connection) as queries:
        ask(WORDS, "o%", 1, "other")
    assert [query["sql"] for query in queries] == [WORDS % ("'o%'", 1, "'other'")]


def test_it_outlasts_a_failure_of_its_first_use():
    with pytest.raises(DataError), transaction.atomic():
        ask(WORDS, "o%", 0, "other")
    assert ask(WORDS, "o%", 1, "other") == [("one",)]


def test_a_slow_one_is_planned_afresh(monkeypatch):
    monkeypatch.setattr(kept_plans, "SLOW_SECONDS", 0)
    assert [ask(WORDS, "o%", 1, "other") for _ in range(3)] == [[("one",)]] * 3
    assert [uses for _, uses in plans()] == [1]


def test_a_migration_of_its_column_costs_only_the_connection():
    ask(WORDS, "o%", 1, "other")
    ask("ALTER TABLE words ALTER word TYPE varchar(16)")
    with pytest.raises(OperationalError, match="older than the schema"):
        ask(WORDS, "o%", 1, "other")
    refresh_connection()
    assert ask(WORDS, "o%", 1, "other") == [("one",)]


def test_a_plan_that_its_table_has_outgrown_is_given_up(monkeypatch):
    monkeypatch.setattr(kept_plans, "CALLS_PER_PLANNING", 3)
    ask(
        "ALTER TABLE words SET (autovacuum_enabled = off); CREATE UNIQUE INDEX ON words (word); ANALYZE words"
    )
    one = Statement("SELECT word FROM words WHERE word = 'one'", blanks=[])

    def plan_after_a_call():
        assert ask(one) == [("one",)]
        [(name,)] = ask("SELECT name FROM pg_prepared_statements")
        return ask(f"EXPLAIN EXECUTE {name}")[0][0].split()[0]

    assert plan_after_a_call() == "Seq"
    ask("INSERT INTO words SELECT generate_series(1, 5000)")
    assert [plan_after_a_call(), plan_after_a_call()] == ["Seq", "Index"]
