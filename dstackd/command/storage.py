"""Gets the database and Redis ready for this release, or says in one line why not."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import DatabaseError, connection
from django.db.migrations.executor import MigrationExecutor

from dstackd.core.coordination import Unavailable, coordinator
from dstackd.core.errors import CannotStart

_START_UP_LOCK = int.from_bytes(b"dstackd")


def claim_data_dir() -> None:
    """An embedded server's locks are in its memory, so no second one may use the folder while it lives."""
    folder = settings.DATA_DIR
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        fcntl.flock(os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
        # SQLite would make it readable by all. Its other files take this one's mode.
        os.close(os.open(connection.settings_dict["NAME"], os.O_CREAT | os.O_RDWR, 0o600))
    except BlockingIOError:
        raise CannotStart(f"Another dstackd is using the data folder {folder}.") from None
    except OSError as error:
        raise CannotStart(f"The data folder {folder} cannot be used: {error.strerror}.") from None


def check_redis() -> None:
    try:
        coordinator().ping()
    except (Unavailable, ValueError) as error:
        raise CannotStart(f"Redis (DSTACKD_REDIS_URL) cannot be reached: {_one_line(error)}") from None


@contextmanager
def migrated_database() -> Iterator[None]:
    """Migrate, and keep other starting processes waiting until the block ends."""
    with explained_failures(), _start_up_lock():
        _migrate()
        yield


@contextmanager
def explained_failures() -> Iterator[None]:
    """For each step of start-up that uses the database or the data folder."""
    try:
        yield
    except DatabaseError as error:
        raise CannotStart(f"{_database_name()} cannot be used: {_one_line(error)}") from None
    except OSError as error:
        raise CannotStart(f"The data folder {settings.DATA_DIR} cannot be used: {error.strerror}.") from None


@contextmanager
def _start_up_lock() -> Iterator[None]:
    try:
        if not settings.EMBEDDED:
            with connection.cursor() as cursor:
                cursor.execute("SELECT pg_advisory_lock(%s)", [_START_UP_LOCK])
                # A migration may think for long between two statements.
                cursor.execute("SET idle_in_transaction_session_timeout = 0")
        yield
    finally:
        connection.close()


def _migrate() -> None:
    executor = MigrationExecutor(connection)
    loader = executor.loader
    libraries = {app.label for app in apps.get_app_configs() if app.name.startswith("django")}
    unknown = sorted(
        key for key in set(loader.applied_migrations) - set(loader.disk_migrations) if key[0] not in libraries
    )
    if unknown:
        raise CannotStart(
            f"{_database_name()} is from a newer release, with the migration {'.'.join(unknown[0])}. "
            "Upgrade dstackd."
        )
    if executor.migration_plan(loader.graph.leaf_nodes()):
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)


def _database_name() -> str:
    if settings.EMBEDDED:
        return f"The database in the data folder {settings.DATA_DIR}"
    return "The database (DSTACKD_DATABASE_URL)"


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
