"""`backup`, `restore` and `move-to-postgres`. Each returns the exit status."""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from django.conf import settings
from django.db import DatabaseError, connection, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import ConnectionHandler
from django.utils import timezone

from backends.models import Account
from dstackd.command import first_run, storage
from dstackd.command.given_files import naming_file
from dstackd.core.encryption import existing_keys, key_file, key_id
from dstackd.core.errors import Refused
from dstackd.core.models import Installation
from dstackd.core.private_files import replacing
from dstackd.monitoring.models import Presence
from dstackd.operations.backup_file import Contents, check_backup, is_backup, read_backup, write_backup
from dstackd.operations.schema import unknown_among
from dstackd.operations.snapshots import Snapshot, load_snapshot, take_snapshot
from fleets.link.leases import forget_all_links
from fleets.local import LOCAL_FLEET_NAME
from fleets.models import Instance


def back_up(path: Path) -> int:
    """It migrates nothing, so a new release can back up the database of the one before it."""
    with storage.explained_failures():
        storage.require_used_database()
        first_run.check_key()
        with naming_file(path):
            if path.exists() and not (path.is_file() and (not path.stat().st_size or is_backup(path))):
                raise Refused("it exists, and is no backup. Name a new file.")
            with replacing(path) as draft, draft.open("wb") as file, take_snapshot(_database()) as snapshot:
                contents = write_backup(file, snapshot, existing_keys(), now=timezone.now())
    print(f"Backed up {contents.row_count} rows to {path}.")
    print(
        f"Restoring it needs {_named(contents.key_ids)}, from {first_run.key_source()}. "
        "No key is in the backup: keep a copy elsewhere."
    )
    _warn_of_unreadable(contents, "Keep that one too, and give this command all of the server's keys.")
    return 0


def restore(path: Path) -> int:
    with naming_file(path):
        contents = check_backup(path)
        if unknown := unknown_among(contents.migrations):
            raise Refused(
                f"it is from the newer release {contents.release}, with the migration "
                f"{'.'.join(unknown[0])}. Upgrade dstackd."
            )
    with storage.explained_failures():
        _require_keys(contents.key_ids)
        if settings.EMBEDDED:
            storage.claim_data_dir()
        with read_backup(path, contents) as snapshot:
            _fill_empty_database(snapshot)
    with storage.migrated_database():
        _forget_processes()
        has_clouds = Account.objects.existing().exists()
    print(f"Restored {contents.row_count} rows, as of {contents.taken_at:%Y-%m-%d %H:%M:%S} UTC.")
    _warn_of_unreadable(contents, "Give the server that key too, before it starts.")
    print("Stop the server that it came from for good. Hosts end the jobs that started after the backup.")
    if has_clouds:
        print(
            "Cloud machines launched since are orphans, and will be terminated. To save their work, "
            "start with DSTACKD_ORPHAN_GRACE_SECONDS=2592000, and look at Orphans in the admin."
        )
    return 0


def move_to_postgres() -> int:
    if settings.EMBEDDED:
        raise Refused("Set DSTACKD_DATABASE_URL and DSTACKD_REDIS_URL to where the server is to move.")
    moved = storage.moved_database_file()
    if not (storage.database_file().exists() or moved.exists()):
        raise Refused(f"The data folder {settings.DATA_DIR} has no database. Name another with --data-dir.")
    storage.lock_data_dir()
    is_repeated = not storage.database_file().exists()
    with storage.explained_failures(), _set_aside(storage.database_file(), moved), _opened(moved) as source:
        storage.refuse_newer_release(source)
        first_run.check_key(source.alias)
        if is_repeated:
            _refuse_second_move(source)
        with take_snapshot(source) as snapshot:
            count = _fill_empty_database(snapshot)
    with storage.migrated_database():
        _forget_processes()
        local = Instance.objects.in_service().exclude(local_machine_id=None).first()
    print(f"Moved {count} rows to PostgreSQL. The embedded database is now {moved}.")
    if not settings.SECRET_KEYS:
        print(f"Give every process the key in {key_file()}, as DSTACKD_SECRET_KEY.")
    if local is not None:
        print(
            f"To keep the fleet {LOCAL_FLEET_NAME} and its jobs, start a worker on this machine, "
            f"with this data folder and DSTACKD_LOCAL_BLOCKS={local.total_blocks or 1}."
        )
    return 0


def _warn_of_unreadable(contents: Contents, way_out: str) -> None:
    if count := contents.unreadable_count:
        print(f"Warning: encrypted values that need a key which `backup` did not have: {count}. {way_out}")


def _refuse_second_move(source: BaseDatabaseWrapper) -> None:
    """Told to use a new database, one would leave behind all that has happened since the first."""
    if Installation._meta.db_table in connection.introspection.table_names():
        ids = list(Installation.objects.using(source.alias).values_list("id", flat=True))
        if Installation.objects.filter(id__in=ids).exists():
            raise Refused(f"{storage.database_name()} has this server's data already. Start the roles on it.")


def _forget_processes() -> None:
    """They worked on the other database. Nobody need wait for their leases, or take them for alive."""
    forget_all_links()
    Presence.objects.all().delete()


def _database() -> BaseDatabaseWrapper:
    return connections["default"]


def _named(key_ids: Collection[str]) -> str:
    return f"the secret key{'s' * (len(key_ids) != 1)} {', '.join(key_ids)}"


def _require_keys(key_ids: Collection[str]) -> None:
    own = [key_id(key) for key in existing_keys()]
    if missing := [each for each in key_ids if each not in own]:
        found = f"{first_run.key_source()} has only {', '.join(own)}" if own else "none is given"
        raise Refused(
            f"The backup needs {_named(missing)}, but {found}. "
            f"Put it in DSTACKD_SECRET_KEY, or in {key_file()}."
        )


def _fill_empty_database(snapshot: Snapshot) -> int:
    with storage.start_up_lock():
        if tables := connection.introspection.table_names():
            instead = (
                "a new data folder" if settings.EMBEDDED else "a new one, before any server starts on it"
            )
            raise Refused(f"{storage.database_name()} is not empty: it has {tables[0]}. Use {instead}.")
        try:
            if not settings.EMBEDDED:
                return load_snapshot(_database(), snapshot)
            with _drafted_sqlite_database():
                return load_snapshot(_database(), snapshot)
        except (DatabaseError, ValueError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")  # The other lines quote the row.
            raise Refused(f"Nothing was written, as the database refused the data: {cause}.") from None


@contextmanager
def _drafted_sqlite_database() -> Iterator[None]:
    path = storage.database_file()
    connection.close()
    with replacing(path) as draft:
        connection.settings_dict["NAME"] = draft
        try:
            yield
        finally:
            connection.close()
            connection.settings_dict["NAME"] = path


@contextmanager
def _set_aside(path: Path, moved: Path) -> Iterator[None]:
    """Before the copy, so that no kill leaves two servers that could run. Another try reads `moved`."""
    if not path.exists():
        yield
        return
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.execute("PRAGMA journal_mode=DELETE")  # Takes in the log, whose name would not follow.
    except sqlite3.Error as error:
        raise Refused(f"{path} cannot be moved: {error}.") from None
    path.rename(moved)
    try:
        yield
    except BaseException:
        moved.rename(path)
        raise


@contextmanager
def _opened(path: Path) -> Iterator[BaseDatabaseWrapper]:
    options = {"ENGINE": "django.db.backends.sqlite3", "NAME": path}
    source = ConnectionHandler({"default": {}, "embedded": options})["embedded"]
    connections[source.alias] = source
    with closing(source):
        yield source
