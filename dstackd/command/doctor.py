"""`doctor` and `health`. Neither changes anything, and each returns the exit status."""

import logging
from collections.abc import Callable, Iterable

from django.conf import settings
from django.db import connection

from dstackd.command import first_run, storage
from dstackd.command.findings import print_finding
from dstackd.core.errors import CannotStart, Refused
from dstackd.monitoring.health import Check, check_loops, check_own_process, check_parts
from dstackd.operations.checkups import estate, machine, public_url, services

logger = logging.getLogger(__name__)


class _Examination:
    def __init__(self) -> None:
        self.problem_count = 0

    def run(self, subject: str, examine: Callable[[], Iterable[Check]]) -> bool:
        """Print what it finds, and say whether all is well. Its failure keeps no other check from running."""
        before = self.problem_count
        try:
            with storage.explained_failures():
                for check in examine():
                    self._note(check)
        except (CannotStart, Refused) as error:
            self._note(Check(subject, False, str(error)))
        except Exception:
            logger.exception("The check crashed")
            self._note(Check(subject, False, "The check crashed. The log says more."))
        return self.problem_count == before

    def _note(self, check: Check) -> None:
        print_finding(check.name, check.detail, is_ok=check.is_ok)
        self.problem_count += not check.is_ok


def doctor() -> int:
    examination = _Examination()
    run = examination.run
    run("settings", machine.check_variables)
    run("data folder", machine.check_data_folder)
    run("disk", machine.check_disk)
    has_database = run("database", _check_database)
    if not settings.EMBEDDED:
        if has_database:
            run("connections", services.check_connections)
            run("clock", services.check_clock)
        if run("Redis", _check_redis):
            run("Redis memory", services.check_redis_memory)
    if has_database and run("migrations", _check_migrations):
        run("key", _check_key)
        run("processes", _check_processes)
        run("loops", check_loops)
        run("hosts", estate.check_hosts)
        run("backends", estate.check_backends)
    else:
        print("Not checked without the database: key, beat, workers, loops, hosts, backends.")
    run("public URL", public_url.check_public_urls)
    run("plugins", estate.check_plugins)
    print(f"Problems: {examination.problem_count}.")
    return 1 if examination.problem_count else 0


def health(role: str) -> int:
    check = check_own_process(role)
    print_finding(check.name, check.detail, is_ok=check.is_ok)
    return 0 if check.is_ok else 1


def _check_database() -> Iterable[Check]:
    if not storage.is_database_used() and settings.EMBEDDED:
        raise CannotStart(
            f"No server has used {settings.DATA_DIR}. Start `dstackd up`, name another folder with "
            "--data-dir, or set DSTACKD_DATABASE_URL."
        )
    with connection.cursor() as cursor:
        if settings.EMBEDDED:
            cursor.execute("PRAGMA query_only = ON")
            cursor.execute("PRAGMA quick_check(1)")
            if (verdict := cursor.fetchone()[0]) != "ok":
                raise CannotStart(f"{storage.database_file()} is damaged: {verdict}. Restore a backup.")
        else:
            cursor.execute("SET default_transaction_read_only = on")
    yield Check("database", True, f"{connection.display_name} answers.")


def _check_migrations() -> Iterable[Check]:
    if not storage.is_database_used():
        raise CannotStart("The database has no tables. Start `dstackd web`, or restore a backup.")
    storage.require_migrated()
    yield Check("migrations", True, "All are applied.")


def _check_redis() -> Iterable[Check]:
    storage.check_redis()
    yield Check("Redis", True, "It answers.")


def _check_key() -> Iterable[Check]:
    first_run.check_key()
    return estate.check_ciphertexts()


def _check_processes() -> Iterable[Check]:
    return (check for check in check_parts() if check.name.lower() not in ("database", "redis"))
