import gzip
import json
import logging
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from uuid import UUID

import psycopg2
import pytest

from dstackd.core.changes import Conflict
from dstackd.core.errors import CannotStart
from dstackd.monitoring.error_texts import safe_text
from dstackd.monitoring.sentry import SentryHandler
from tests.support.deployments import server_environment

SECRET = "hunter2-hunter2"


@pytest.fixture
def sentry(monkeypatch):
    """Takes envelopes as Sentry's ingestion does: for a known project, with its key."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
            is_known = self.path == "/api/7/envelope/" and "sentry_key=key" in self.headers["X-Sentry-Auth"]
            server.envelopes += [body.decode()] if is_known else []
            self.send_response(200 if is_known else 403)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.envelopes, server.dsn = [], f"http://key@127.0.0.1:{server.server_port}/7"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def crash(folder, **settings):
    environment = server_environment(folder, data_dir=folder, **settings)
    environment |= {"DJANGO_SETTINGS_MODULE": "dstackd.settings", "SECRET": SECRET}
    command = [sys.executable, "-m", "tests.monitoring.crashing"]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1, result.stderr
    return result


def test_json_logs_have_one_object_a_line_and_sentry_is_not_loaded(tmp_path):
    result = crash(tmp_path, log_format="json")

    lines = [json.loads(line) for line in result.stderr.splitlines()]
    assert result.stdout == "False\n"
    assert [(line["level"], line["logger"], "traceback" in line) for line in lines[-7:]] == [
        ("WARNING", "py.warnings", False),
        ("WARNING", "runs", False),
        ("ERROR", "runs", False),
        ("ERROR", "django.request", True),
        ("ERROR", "celery.app.trace", True),
        ("ERROR", "dstackd.monitoring.logs", True),
        ("ERROR", "dstackd.command.shutdown", True),
    ]
    assert lines[-6]["message"] == "Only a warning about ü\udcff\n"
    assert lines[-2]["thread"] == "stray"
    assert lines[-1]["traceback"].endswith("second line")


def test_sentry_gets_each_crash_with_its_stack_and_without_any_value(tmp_path, sentry):
    result = crash(tmp_path, sentry_dsn=sentry.dsn)

    assert result.stdout == "True\n"
    assert SECRET not in "".join(sentry.envelopes)
    logged, request, task, stray, vital = (json.loads(body.splitlines()[2]) for body in sentry.envelopes)
    assert logged["logentry"] == {"message": "No good: %s in %s", "params": ["…", str(UUID(int=1))]}
    assert (request["tags"]["route"], task["tags"]["task"]) == ("api/<str:word>", "crash")
    assert (stray["tags"]["thread"], vital["tags"]["thread"]) == ("stray", "vital")
    for event in (request, task, stray, vital):
        cause, error = event["exception"]["values"]
        assert (cause["type"], error["type"]) == ("ValueError", "RuntimeError")
        assert error["value"] == "…\nsecond line"
        assert cause["stacktrace"]["frames"][-1]["context_line"].strip() == "int(password)"


def refuse(value):
    raise RuntimeError(f"The host refused the key {value!r}, so add it again")


def conflict(_):
    raise Conflict("job 17")


TEXTS = [
    (refuse, "The host refused the key … so add it again"),
    (conflict, "job 17"),
    (int, "invalid literal for int() with base … …"),
    (open, "[Errno 2] No such file or directory: …"),
    (lambda value: value.offer, "'str' object has no attribute 'offer'"),
    (lambda value: getattr(None, value), "'NoneType' object has no attribute …"),
    (lambda value: {}["price"], "'price'"),
    (lambda value: {}[value], "…"),
    (lambda value: {}[f"file:{value}"], "…"),
    (lambda value: {}["!?.,"[: len(value)]], "…"),
]


@pytest.mark.parametrize(("fail", "text"), TEXTS)
def test_an_errors_text_keeps_its_fixed_words_and_no_value(fail, text):
    with pytest.raises(Exception, match=r".") as raised:
        fail(SECRET)
    assert safe_text(raised.value) == text


def test_a_database_error_names_its_place_and_no_row(postgres):
    with pytest.raises(psycopg2.Error, match=SECRET) as raised:
        postgres.query(f"CREATE TEMP TABLE t (a text CHECK (a = '')); INSERT INTO t VALUES ('{SECRET}')")
    assert safe_text(raised.value) == "SQLSTATE 23514, table t, constraint t_a_check"


def test_a_library_error_without_a_stack_is_not_sent(sentry):
    handler = SentryHandler(sentry.dsn)
    for name in ("django.request", "fleets.link"):
        handler.handle(logging.makeLogRecord({"name": name, "msg": "Service Unavailable"}))
    handler.client.close(timeout=60)

    assert [json.loads(body.splitlines()[2])["logger"] for body in sentry.envelopes] == ["fleets.link"]


@pytest.mark.parametrize("dsn", [SECRET, "http://127.0.0.1/7", f"http://{SECRET}@127.0.0.1:port/7"])
def test_a_bad_dsn_is_refused_without_being_shown(dsn):
    with pytest.raises(CannotStart, match="DSTACKD_SENTRY_DSN must look like") as refusal:
        SentryHandler(dsn)
    assert SECRET not in str(refusal.value)
