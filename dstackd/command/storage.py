"""Gets the database and Redis ready for this release, or says in one line why not."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from django.conf import settings
from django.core.management import call_command
from django.db import Error, connection, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader

from dstackd.core.coordination import Unavailable, coordinator
from dstackd.core.deadlocks import outlast_deadlocks
from dstackd.core.errors import CannotStart, Refused
from dstackd.core.models import Installation
from dstackd.operations.rotation import key_source_name, other_connections
from dstackd.operations.schema import newer_migrations

_LOCK_FILE = "lock"
_START_UP_LOCK = int.from_bytes(b"dstackd")


def database_file() -> Path:
    return Path(settings.DATA_DIR, "dstackd.db")


def moved_database_file() -> Path:
    return Path(f"{database_file()}.moved")


def claim_data_dir() -> None:
    """An embedded server's locks are in its memory, so no second one may use the folder while it lives."""
    lock_data_dir()
    with explained_failures():
        refuse_moved_database()
        # SQLite would make it readable by all. Its other files take this one's mode.
        os.close(os.open(database_file(), os.O_CREAT | os.O_RDWR, 0o600))


def lock_data_dir() -> None:
    if not try_to_lock_data_dir():
        raise CannotStart(f"Another dstackd is using the data folder {settings.DATA_DIR}.")


def try_to_lock_data_dir() -> bool:
    """Until this process ends."""
    with explained_failures():
        settings.DATA_DIR.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(settings.DATA_DIR / _LOCK_FILE, os.O_CREAT | os.O_RDWR, 0o600)
        if is_locked := _try_to_lock(descriptor):
            name = key_source_name().encode()
            with suppress(OSError):  # On a full disk, `rotate-key` refuses instead.
                os.ftruncate(descriptor, 0)
                os.write(descriptor, name)
        return is_locked


def other_key_sources() -> list[str]:
    """One for each other process on this database. If an embedded one has none, none can start afterwards."""
    if not settings.EMBEDDED:
        return other_connections()
    return [] if try_to_lock_data_dir() else [(settings.DATA_DIR / _LOCK_FILE).read_text(errors="replace")]


def refuse_moved_database() -> None:
    if moved_database_file().exists() and not database_file().exists():
        raise CannotStart(
            f"The server of the data folder {settings.DATA_DIR} has moved to PostgreSQL. "
            f"Set DSTACKD_DATABASE_URL and DSTACKD_REDIS_URL, or rename {moved_database_file().name} "
            f"to {database_file().name} to undo the move."
        )


def is_database_used() -> bool:
    """Whether a server has set it up. Asking creates no database."""
    if settings.EMBEDDED:
        refuse_moved_database()
        if not (database_file().exists() and database_file().stat().st_size):
            return False
    return Installation._meta.db_table in connection.introspection.table_names()


def require_used_database() -> None:
    if not is_database_used():
        instead = " Name another with --data-dir, or set DSTACKD_DATABASE_URL." * settings.EMBEDDED
        raise CannotStart(f"{database_name()} has not been used by a server.{instead}")
    refuse_newer_release(connections["default"])


def refuse_newer_release(database: BaseDatabaseWrapper) -> None:
    _refuse_newer(MigrationLoader(database))


def require_migrated() -> None:
    if _has_migrations_to_do():
        raise CannotStart(f"{database_name()} is from an earlier release. Start this one, which migrates it.")


def check_redis() -> None:
    try:
        coordinator().ping()
    except (Unavailable, ValueError) as error:
        raise CannotStart(f"Redis (DSTACKD_REDIS_URL) cannot be reached: {_one_line(error)}") from None


@contextmanager
def migrated_database() -> Iterator[None]:
    """Migrate, and keep other starting processes waiting until the block ends."""
    with explained_failures(), start_up_lock():
        if _has_migrations_to_do():
            # An earlier release's workers may lock tables in another order. Each migration is atomic.
            outlast_deadlocks(
                lambda: call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
            )
        yield


@contextmanager
def explained_failures() -> Iterator[None]:
    """For each step of start-up that uses the database or the data folder."""
    try:
        yield
    except Error as error:
        raise CannotStart(f"{database_name()} cannot be used: {_one_line(error)}") from None
    except OSError as error:
        raise CannotStart(f"The data folder {settings.DATA_DIR} cannot be used: {error.strerror}.") from None


@contextmanager
def start_up_lock() -> Iterator[None]:
    try:
        if not settings.EMBEDDED:
            with connection.cursor() as cursor:
                cursor.execute("SELECT pg_advisory_lock(%s)", [_START_UP_LOCK])
                # A migration may think for long between two statements.
                cursor.execute("SET idle_in_transaction_session_timeout = 0")
        yield
    finally:
        connection.close()


@contextmanager
def key_file_lock() -> Iterator[None]:
    """Two rotations at once could each write a new key to the file, and one of those would be lost."""
    folder = os.open(settings.DATA_DIR, os.O_RDONLY)  # The file itself is replaced as it changes.
    try:
        if not _try_to_lock(folder):
            raise Refused("Another `dstackd rotate-key` is at work.")
        yield
    finally:
        os.close(folder)


def database_name() -> str:
    if settings.EMBEDDED:
        return f"The database in the data folder {settings.DATA_DIR}"
    return "The database (DSTACKD_DATABASE_URL)"


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _has_migrations_to_do() -> bool:
    executor = MigrationExecutor(connection)
    _refuse_newer(executor.loader)
    return bool(executor.migration_plan(executor.loader.graph.leaf_nodes()))


def _refuse_newer(loader: MigrationLoader) -> None:
    if unknown := newer_migrations(loader):
        raise CannotStart(
            f"{database_name()} is from a newer release, with the migration {'.'.join(unknown[0])}. "
            "Upgrade dstackd."
        )


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
