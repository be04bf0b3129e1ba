"""The `dstackd` command. Django loads only after the arguments have had their say in its settings."""

import argparse
import atexit
import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from dstackd.command.findings import print_finding
from dstackd.command.shutdown import Shutdown
from dstackd.command.simulate_options import add_simulate_command
from dstackd.core.errors import CannotStart, Refused
from dstackd.core.queue_names import QUEUES

OPERATIONS = {
    "doctor": "name what is wrong, and change nothing",
    "health": "say whether this machine's process of a role works",
    "backup": "write the database to a file, also while the server runs",
    "restore": "fill an empty database from a backup",
    "move-to-postgres": "move the embedded database to DSTACKD_DATABASE_URL",
    "rotate-key": "encrypt every stored secret with a new key",
}


def main() -> NoReturn:
    arguments = _parse_arguments()
    warnings.filterwarnings("ignore", module="asyncssh")  # It names algorithms that are deprecated.
    gc.set_threshold(20_000)  # An import or a query makes more objects than the default 700.
    atexit.register(gc.freeze)  # Or the exit would collect all that was loaded.
    if arguments.data_dir is not None:
        os.environ["DSTACKD_DATA_DIR"] = str(arguments.data_dir)
    os.environ["DJANGO_SETTINGS_MODULE"] = "dstackd.settings"
    if arguments.command == "simulate":
        sys.exit(_status_of(lambda: _simulate(arguments)))
    if arguments.command in OPERATIONS:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it removes its drafts.
        sys.exit(_status_of(lambda: _operate(arguments)))
    shutdown = Shutdown()
    shutdown.exit(_status_of(lambda: _run(arguments, shutdown)))


def _status_of(run: Callable[[], int]) -> int:
    try:
        return run()
    except (CannotStart, Refused) as error:
        print("dstackd:", *str(error).splitlines(), file=sys.stderr)  # It may quote a name from a file.
    except KeyboardInterrupt:
        print("dstackd: Interrupted.", file=sys.stderr)
    except Exception:
        logging.getLogger(__name__).exception("dstackd crashed")
    return 1


def _simulate(arguments: argparse.Namespace) -> int:
    from dstackd.command.simulate import simulate

    return simulate(arguments)


def _operate(arguments: argparse.Namespace) -> int:
    try:
        _set_up_django()
    except CannotStart as error:
        if arguments.command != "doctor":
            raise
        print_finding("settings", f"{error} Nothing else can be checked before that.", is_ok=False)
        return 1
    from dstackd.command import doctor, rotate_key, transfers

    operations: dict[str, Callable[[], int]] = {
        "backup": lambda: transfers.back_up(arguments.file),
        "restore": lambda: transfers.restore(arguments.file),
        "move-to-postgres": transfers.move_to_postgres,
        "rotate-key": rotate_key.rotate_key,
        "doctor": doctor.doctor,
        "health": lambda: doctor.health(arguments.role),
    }
    return operations[arguments.command]()


def _set_up_django() -> None:
    import django

    django.setup()


def _run(arguments: argparse.Namespace, shutdown: Shutdown) -> int:
    _set_up_django()
    from dstackd.operations.rotation import name_connections

    name_connections()
    if arguments.command == "backend":
        from dstackd.command import backend

        if arguments.action == "apply":
            return backend.apply(arguments.file)
        return backend.check(arguments.config, arguments.project, arguments.type)
    from dstackd.command import commands

    match arguments.command:
        case "up":
            options = {"config": arguments.config, "exit_after": arguments.exit}
            return commands.up(shutdown, arguments.host, arguments.port, arguments.files, **options)
        case "web":
            return commands.web(shutdown, arguments.host, arguments.port)
        case "worker":
            return commands.worker(shutdown, arguments.queue or QUEUES)
        case _:
            return commands.beat(shutdown)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="dstackd", description="A control plane for teams that share GPUs.")
    parser.add_argument("--version", action="version", version=f"dstackd {version('dstackd')}")
    commands = parser.add_subparsers(dest="command", required=True)
    up = commands.add_parser("up", help="run the whole server in one process")
    web = commands.add_parser("web", help="serve the API and the admin")
    worker = commands.add_parser("worker", help="run the control loops and the link to the hosts")
    beat = commands.add_parser("beat", help="start the periodic sweeps")
    others = (*_add_backend_commands(commands), *_add_operations(commands), add_simulate_command(commands))
    for command in (up, web, worker, beat, *others):
        command.add_argument("--data-dir", type=Path, metavar="DIR", help="default: ~/.dstackd")
    for command in (up, web):
        command.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
        command.add_argument(
            "--port", type=_port, default=3000, help="default: %(default)s; 0 picks a free one"
        )
    worker.add_argument("--queue", action="append", choices=QUEUES, help="default: both")
    up.add_argument("--config", type=Path, metavar="FILE", help="dstack's server/config.yml, to apply")
    up.add_argument("--exit", action="store_true", help="end with the status of the FILEs' runs")
    up.add_argument(
        "files", nargs="*", type=Path, metavar="FILE", help="a run to apply and stream the logs of"
    )
    return parser.parse_args()


def _add_backend_commands(commands: Any) -> list[argparse.ArgumentParser]:
    backend = commands.add_parser("backend", help="configure and try cloud backends")
    actions = backend.add_subparsers(dest="action", required=True)
    apply = actions.add_parser("apply", help="store the projects and backends of dstack's server/config.yml")
    apply.add_argument("file", type=Path, metavar="FILE")
    check = actions.add_parser("check", help="try credentials, permissions, image, network and offers")
    check.add_argument("--project", metavar="NAME", help="default: all")
    check.add_argument("--config", type=Path, metavar="FILE", help="try this file's, not the stored backends")
    check.add_argument("type", nargs="?", metavar="TYPE", help="such as aws; default: all")
    return [apply, check]


def _add_operations(commands: Any) -> list[argparse.ArgumentParser]:
    parsers = {name: commands.add_parser(name, help=text) for name, text in OPERATIONS.items()}
    for name in ("backup", "restore"):
        parsers[name].add_argument("file", type=Path, metavar="FILE")
    parsers["health"].add_argument("role", choices=("web", "worker", "beat"))
    return list(parsers.values())


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
