import pytest
from django.db import connection

from dstackd.celery import create_app


@pytest.mark.django_db(transaction=True)
def test_a_task_that_loses_its_connection_warns_in_one_line_and_the_next_one_reconnects(caplog):
    answers = []

    @create_app().task(name="ask", shared=False)
    def ask(sql):
        with connection.cursor() as cursor:
            cursor.execute(sql)
            answers.append(cursor.fetchone())

    ask("SELECT pg_terminate_backend(pg_backend_pid())")
    ask("SELECT 7")

    assert answers == [(7,)]
    [record] = caplog.records
    assert (record.levelname, record.exc_info) == ("WARNING", None)
    assert "ask failed on the database" in record.message
