import sqlite3
from contextlib import closing

import pytest
from django.db import connection, connections
from django.db.utils import ConnectionHandler

from dstackd.operations.schema import current_tables
from dstackd.operations.snapshots import take_snapshot
from tests.operations.stored import execute

pytestmark = pytest.mark.xdist_group("operations")


def count_rows(snapshot):
    return {table.name: len(list(table.rows)) for table in snapshot.tables}


@pytest.mark.django_db(transaction=True)
def test_a_snapshot_of_postgres_has_every_table_as_of_one_moment(api, postgres):
    api.post("secrets/create_or_update", {"name": "hub", "value": "x"})

    with take_snapshot(connections["default"]) as snapshot:
        postgres.query("DELETE FROM core_secret", url=postgres.url(connection.settings_dict["NAME"]))
        counts = count_rows(snapshot)

    assert counts["core_secret"] == 1
    assert counts.keys() == current_tables().keys()
    assert counts.keys() | {"django_migrations"} == set(connection.introspection.table_names())


def test_a_snapshot_of_sqlite_follows_its_migrations_and_holds_up_no_writer(data_dir, django_db_blocker):
    execute(data_dir, "DROP TABLE django_session")
    execute(data_dir, "DELETE FROM django_migrations WHERE app = 'sessions'")
    path = data_dir / "dstackd.db"
    options = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": path,
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
    database = connections["embedded"] = ConnectionHandler({"default": {}, "embedded": options})["embedded"]

    with django_db_blocker.unblock(), closing(database), take_snapshot(database) as snapshot:
        with closing(sqlite3.connect(path, isolation_level=None, timeout=0)) as writer:
            writer.execute("DELETE FROM core_secret")
        counts = count_rows(snapshot)
    del connections["embedded"]

    assert counts["core_secret"] == 1
    assert counts.keys() == current_tables().keys() - {"django_session"}
