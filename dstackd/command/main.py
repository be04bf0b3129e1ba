"""The `dstackd` command. Django loads only after the arguments have had their say in its settings."""

import argparse
import logging
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from dstackd.command.shutdown import Shutdown
from dstackd.core.errors import CannotStart, Refused

QUEUES = ("fast", "slow")


def main() -> NoReturn:
    arguments = _parse_arguments()
    shutdown = Shutdown()
    if arguments.data_dir is not None:
        os.environ["DSTACKD_DATA_DIR"] = str(arguments.data_dir)
    os.environ["DJANGO_SETTINGS_MODULE"] = "dstackd.settings"
    try:
        status = _run(arguments, shutdown)
    except (CannotStart, Refused) as error:
        print("dstackd:", *str(error).splitlines(), file=sys.stderr)  # It may quote a name from a file.
        status = 1
    except Exception:
        logging.getLogger(__name__).exception("dstackd crashed")
        status = 1
    shutdown.exit(status)


def _run(arguments: argparse.Namespace, shutdown: Shutdown) -> int:
    import django

    django.setup()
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
    for command in (up, web, worker, beat, *_add_backend_commands(commands)):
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


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
