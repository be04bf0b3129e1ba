import pytest
from django.db import connection

from dstackd.core import liveness
from dstackd.core.liveness import refresh_connection
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def pings(monkeypatch):
    """Those of a connection that is kept, as a server's is."""
    connection.close()
    monkeypatch.setitem(connection.settings_dict, "CONN_MAX_AGE", None)
    answers, ping = [], connection.is_usable
    monkeypatch.setattr(connection, "is_usable", lambda: answers.append(ping()) or answers[-1])
    yield answers
    connection.close()


def backend_pid():
    refresh_connection()
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return cursor.fetchone()[0]


def test_a_connection_in_use_is_kept_without_a_ping(pings):
    assert backend_pid() == backend_pid() == backend_pid()
    assert pings == []


def test_a_connection_that_was_long_unused_is_pinged(pings, monkeypatch):
    first = backend_pid()
    monkeypatch.setattr(liveness, "TRUSTED_FOR_SECONDS", 0)
    assert (backend_pid(), pings) == (first, [True])


def test_a_connection_that_postgresql_has_ended_is_replaced_before_a_query_fails(pings, postgres):
    first = backend_pid()
    postgres.query("SELECT pg_terminate_backend(%s)", [first])
    wait_until(lambda: not postgres.query("SELECT 1 FROM pg_stat_activity WHERE pid = %s", [first]))
    assert backend_pid() != first
    assert pings == [False]
