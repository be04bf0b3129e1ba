import ssl
import subprocess
import threading
import time
from collections import namedtuple
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from django.db import connection
from redis import Redis

from backends.models import Account, Stock
from dstackd.command.doctor import doctor
from dstackd.command.storage import explained_failures
from dstackd.core.encryption import encrypt
from dstackd.core.errors import CannotStart
from dstackd.core.models import Installation
from dstackd.operations.checkups import machine, services
from dstackd.operations.checkups.estate import check_ciphertexts
from dstackd.operations.checkups.public_url import check_public_urls
from fleets.models import Instance
from tests.operations.stored import tables_of
from tests.support.command import run_dstackd

pytestmark = pytest.mark.xdist_group("operations")


def failures(output):
    lines = [line.removeprefix("  FAIL  ") for line in output.splitlines() if line.startswith("  FAIL")]
    return dict(line.split(": ", 1) for line in lines)


def only_failure(checks):
    [check] = checks
    assert not check.is_ok
    return check.detail


def test_it_names_several_problems_of_a_server_that_cannot_start_and_changes_nothing(data_dir, tmp_path):
    (data_dir / "secret-key").unlink()
    (data_dir / "dstackd.db").chmod(0o644)
    before = tables_of(data_dir), set(data_dir.glob("[!d]*"))

    process = run_dstackd(tmp_path, "doctor", log_keep_days=3, plugins="absent")

    found = failures(process.stdout)
    assert (process.returncode, process.stderr) == (1, "")
    assert found["settings"].endswith("Did you mean DSTACKD_LOGS_KEEP_DAYS?")
    assert "chmod 600" in found["data folder"]
    assert "That file is missing or empty" in found["key"]
    assert "'absent', which is not installed" in found["plugins"]
    assert (tables_of(data_dir), set(data_dir.glob("[!d]*"))) == before


def test_it_names_a_setting_that_django_cannot_start_with(tmp_path):
    process = run_dstackd(tmp_path, "doctor", web_threads="many")
    assert process.returncode == 1
    assert failures(process.stdout)["settings"].startswith("DSTACKD_WEB_THREADS must be a number")


def test_it_creates_no_data_folder(settings, tmp_path, capsys):
    settings.DATA_DIR = tmp_path / "data"
    assert doctor() == 1
    assert "Start `dstackd up`" in failures(capsys.readouterr().out)["database"]
    assert not settings.DATA_DIR.exists()


def test_it_names_what_is_wrong_in_production(estate, settings, tmp_path, closed_port, capsys):
    Installation.objects.create(encrypted_probe=encrypt("dstackd"))
    Instance.objects.filter(id=estate.add_host().id).update(unreachable=True)
    account = Account.objects.create(project=estate.project, name="aws", encrypted_config=encrypt("{}"))
    Stock.objects.create(account=account, trouble="Its credentials were refused.")
    settings.EMBEDDED, settings.DATA_DIR = False, tmp_path
    settings.SECRET_KEYS = ("n" * 32, *settings.SECRET_KEYS)
    settings.REDIS_URL = f"redis://:hunter2@127.0.0.1:{closed_port}/0"
    settings.PLUGIN_URL = f"http://127.0.0.1:{closed_port}/hunter2"

    assert doctor() == 1

    found = failures(output := capsys.readouterr().out)
    assert "cannot be reached" in found["Redis"]
    assert "cannot be reached" in found["plugins"]
    assert found["key"].endswith("Run `dstackd rotate-key`.")
    assert found["Beat"].endswith("Start `dstackd beat`.")
    assert found["Workers of the fast queue"].endswith("Start `dstackd worker`.")
    assert found["hosts"].startswith("rack-0 of project main is unreachable.")
    assert found["backends"].endswith("were refused. Try `dstackd backend check --project main aws`.")
    assert "hunter2" not in output


def test_a_database_that_was_only_migrated_needs_no_key(db, settings, tmp_path):
    settings.SECRET_KEYS, settings.DATA_DIR = (), tmp_path
    assert [check.is_ok for check in check_ciphertexts()] == [True]


def test_a_connection_that_is_lost_on_the_way_is_no_crash(db):
    cursor = connection.cursor()
    cursor.close()
    with pytest.raises(CannotStart, match="cannot be used: cursor already closed"), explained_failures():
        cursor.execute("SELECT 1")


def test_a_full_disk(settings, tmp_path, monkeypatch):
    settings.DATA_DIR = tmp_path
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(5 * 2**20))
    assert only_failure(machine.check_disk()).startswith("5 MiB are free")


def test_too_few_connections(db, settings):
    settings.WEB_THREADS = 1000
    assert "Raise PostgreSQL's max_connections" in only_failure(services.check_connections())


@pytest.mark.parametrize(("seconds", "words"), [(3600, "s ahead of"), (-3600, "s behind")])
def test_a_wrong_clock(db, monkeypatch, seconds, words):
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + seconds)
    assert words in only_failure(services.check_clock())


def test_a_redis_that_evicts_or_is_full(redis, settings):
    settings.REDIS_URL = redis.url
    with Redis.from_url(redis.url) as client:
        client.config_set("maxmemory-policy", "allkeys-lru")
        assert next(services.check_redis_memory()).is_ok  # Without a limit, it never does.
        client.config_set("maxmemory", "1gb")
        assert "allkeys-lru drops locks" in only_failure(services.check_redis_memory())
        client.config_set("maxmemory-policy", "noeviction")
        client.config_set("maxmemory", "1")
        assert "Raise maxmemory" in only_failure(services.check_redis_memory())


@pytest.fixture
def proxy(settings, tmp_path, monkeypatch):
    """Starts what stands at the public URL."""

    def start(*, days=30, is_trusted=True, status=200, loops=False):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                is_loop = loops and self.path.startswith("/admin/")
                self.send_response(301 if is_loop else status)
                self.send_header("Location", origin + self.path if is_loop else "")
                self.end_headers()

        request = (
            f"openssl req -x509 -newkey ed25519 -nodes -subj /CN=proxy -days {days} -keyout key -out cert"
        )
        command = [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / ("cert" if is_trusted else "none")))
        settings.CSRF_TRUSTED_ORIGINS = [origin := f"https://127.0.0.1:{server.server_port}"]

    with ExitStack() as stack:
        yield start


PROXIES = {
    "well": ({}, True, "its certificate lasts 30 more days"),
    "expiring": ({"days": 2}, False, "expires within 7 days"),
    "unknown authority": ({"is_trusted": False}, False, "a certificate that is not accepted"),
    "no server behind it": ({"status": 502}, False, "answers 502"),
    "hides the scheme": ({"loops": True}, False, "X-Forwarded-Proto"),
}


@pytest.mark.parametrize(("options", "is_ok", "words"), PROXIES.values(), ids=PROXIES.keys())
def test_the_public_url(proxy, options, is_ok, words):
    proxy(**options)
    [check] = check_public_urls()
    assert check.is_ok == is_ok
    assert words in check.detail
