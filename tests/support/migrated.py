"""Databases with every table and no data, so that a test's server need not spend seconds on migrations.

The real migrations make each once. It is kept, under the hash of what made it, for every process to copy.
"""

import fcntl
import hashlib
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from tests.support.clients import REPOSITORY

_CACHE = REPOSITORY / ".databases_cache"
_SQLITE_FILE = "dstackd.db"


def add_sqlite_database(data_dir):
    """Unless the folder has one."""

    def make(folder):
        migrate(folder)
        with closing(sqlite3.connect(folder / _SQLITE_FILE)) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (folder / _SQLITE_FILE).chmod(0o600)
        return folder / _SQLITE_FILE

    if not (data_dir / _SQLITE_FILE).exists():
        data_dir.mkdir(0o700, parents=True, exist_ok=True)
        shutil.copy(_made_once(f"sqlite-{sqlite3.sqlite_version}", make), data_dir / _SQLITE_FILE)


def create_postgres_database(postgres):
    """Return its URL."""

    def make(folder):
        source = postgres.create_database()
        migrate(folder, database_url=source)
        postgres.dump(source, folder / "dump")
        return folder / "dump"

    url = postgres.create_database()
    [(release,)] = postgres.query("SHOW server_version_num")
    postgres.restore(url, _made_once(f"postgres-{release}", make))
    return url


def migrate(data_dir, *target, database_url=None):
    """To the end, or forwards or back to the `target`: an app and one of its migrations."""
    command = [sys.executable, REPOSITORY / "manage.py", "migrate", "--skip-checks", "--verbosity", "0"]
    environment = {"DSTACKD_DATA_DIR": str(data_dir)}
    if database_url:
        environment |= {"DSTACKD_DATABASE_URL": database_url, "DSTACKD_REDIS_URL": "redis://127.0.0.1:1/0"}
    subprocess.run([*command, *target], env=environment, check=True)


def _made_once(kind, make):
    _CACHE.mkdir(exist_ok=True)
    path = _CACHE / f"{kind}-{_migrations_hash()}"
    with (_CACHE / f"{kind}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
                make(Path(folder)).rename(path)
    return path


def _migrations_hash():
    digest = hashlib.sha256(f"{version('django')} {version('django-celery-beat')}".encode())
    for pattern in ("[!.]*/migrations/*.py", "dstackd/*/migrations/*.py"):
        for path in sorted(REPOSITORY.glob(pattern)):
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]
