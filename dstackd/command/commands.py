"""`up`, `web`, `worker` and `beat`. Each returns the process's exit status."""

import gc
import logging
import shlex
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from django.conf import settings
from django.db import connection

from dstackd.command import first_run, roles, storage
from dstackd.command.rotate_key import finish_rotation
from dstackd.command.run_files import apply_files, follow_runs, read_run_files
from dstackd.command.server_config import apply_server_config, read_server_config
from dstackd.command.shutdown import Shutdown
from dstackd.core.errors import CannotStart
from dstackd.core.models import Project, User
from dstackd.core.models.installation import pin_host_key
from dstackd.core.policies.registry import policies_in_use
from dstackd.core.queue_names import QUEUES
from dstackd.schedule import add_missing_sweeps

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    admin: User
    main_project: Project
    admin_token: str | None


def up(
    shutdown: Shutdown, host: str, port: int, files: Sequence[Path], *, config: Path | None, exit_after: bool
) -> int:
    policies_in_use()  # A plugin that cannot be loaded stops the start.
    server_config = config and read_server_config(config)
    specs = read_run_files(files)
    listeners = roles.listen(host, port)
    if settings.EMBEDDED:
        storage.claim_data_dir()
    prepared = _prepare(must_know_token=True)
    with storage.explained_failures():
        roles.start_worker(shutdown, QUEUES, prepared.main_project)
        if server_config:
            apply_server_config(server_config, prepared.admin)
        runs = apply_files(specs, prepared.main_project, prepared.admin)
    roles.start_beat(shutdown)
    roles.start_web(shutdown, listeners)
    _welcome(_address(host, listeners.web), prepared.admin_token or "")
    status = follow_runs(runs, shutdown.requested)
    if exit_after:
        return 128 + shutdown.signal_number if status is None else status
    return _serve(shutdown)


def web(shutdown: Shutdown, host: str, port: int) -> int:
    _require_shared_services("web")
    policies_in_use()
    listeners = roles.listen(host, port)
    _prepare()
    roles.start_web(shutdown, listeners)
    logger.info("Serving at %s", _address(host, listeners.web))
    return _serve(shutdown)


def worker(shutdown: Shutdown, queues: Sequence[str]) -> int:
    _require_shared_services("worker")
    with storage.explained_failures():
        roles.start_worker(shutdown, queues, _prepare().main_project)
    logger.info("Working on the queues: %s", ", ".join(queues))
    return _serve(shutdown)


def beat(shutdown: Shutdown) -> int:
    _require_shared_services("beat")
    _prepare()
    roles.start_beat(shutdown)
    logger.info("Beating")
    return _serve(shutdown)


def _require_shared_services(command: str) -> None:
    if settings.EMBEDDED:
        raise CannotStart(
            f"`dstackd {command}` needs DSTACKD_DATABASE_URL and DSTACKD_REDIS_URL. "
            "Without them, use `dstackd up`."
        )


def _prepare(*, must_know_token: bool = False) -> Prepared:
    storage.check_redis()
    with storage.migrated_database():
        installation = first_run.ensure_installation()
        pin_host_key()
        if settings.EMBEDDED:
            finish_rotation()
        admin = first_run.ensure_admin()
        token = first_run.ensure_admin_token(installation, admin, must_know=must_know_token)
        add_missing_sweeps()
        return Prepared(admin, first_run.ensure_main_project(admin), token)


def _serve(shutdown: Shutdown) -> int:
    connection.close()
    gc.freeze()  # What start-up loaded stays for good, so the collector need not pause to look at it.
    # Each query gives the interpreter up. Beside a long pass, getting it back would take 5 ms every time.
    sys.setswitchinterval(0.001)
    return shutdown.wait()


def _address(host: str, listener: socket.socket) -> str:
    shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{shown}]' if ':' in shown else shown}:{listener.getsockname()[1]}"


def _welcome(address: str, token: str) -> None:
    project, name = first_run.MAIN_PROJECT_NAME, first_run.ADMIN_NAME
    print(
        f"dstackd is ready.\n"
        f"  Admin:   {address}/admin/\n"
        f"  Sign in: as {name}, with the token below for a password\n"
        f"  Client:  dstack project add --name {project} --url {address} --token {shlex.quote(token)}\n",
        flush=True,
    )
