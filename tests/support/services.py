"""Private copies of PostgreSQL and Redis, on free loopback ports."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from uuid import uuid4

import psycopg2
import redis

from tests.support.ports import free_port
from tests.support.waiting import wait_until


class Service:
    STOP_SIGNAL = signal.SIGTERM

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="dstackd-test-"))
        self.port = free_port()
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def stop(self):
        self.process.send_signal(signal.SIGCONT)
        self.process.send_signal(self.STOP_SIGNAL)
        self.process.wait()

    def _launch(self, command, **options):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, **options)
        wait_until(lambda: self.process.poll() is not None or self.answers(), what=command[0])
        assert self.process.poll() is None, (self.folder / "log").read_text()


class Postgres(Service):
    STOP_SIGNAL = signal.SIGINT

    def __init__(self, *, durable=False):
        super().__init__()
        self._durable = durable
        initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self._programs = Path(initdb).resolve().parent
        self._as_user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(self.folder, "postgres")
            self._as_user = {"user": "postgres", "group": "postgres", "extra_groups": []}
        options = ["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"]
        command = [self._programs / "initdb", *options]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self._as_user)

    def start(self):
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-N", "300"]
        self._launch(
            [self._programs / "postgres", *options, *([] if self._durable else ["-F"])], **self._as_user
        )

    def answers(self):
        with suppress(psycopg2.OperationalError):
            return self.query("SELECT 1")

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """Return its URL."""
        name = f"server_{uuid4().hex}"
        self.query(f"CREATE DATABASE {name}")
        return self.url(name)

    def dump(self, url, path):
        subprocess.run([self._programs / "pg_dump", "--format=custom", "--file", path, url], check=True)

    def restore(self, url, path):
        command = [self._programs / "pg_restore", "--single-transaction", "--dbname", url, path]
        subprocess.run(command, check=True)

    def query(self, sql, parameters=None, *, url=None):
        with closing(psycopg2.connect(url or self.url())) as connection:
            connection.autocommit = True
            cursor = connection.cursor()
            cursor.execute(sql, parameters)
            return cursor.fetchall() if cursor.description else None


class Redis(Service):
    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        self._launch(["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""])

    def answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), timeout=1) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(16).startswith(b"+PONG")

    def flush(self):
        with redis.Redis.from_url(self.url) as client:
            client.flushall()
