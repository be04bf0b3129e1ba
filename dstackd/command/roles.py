"""The three roles. Embedded or not, each is the same threads; only the broker and the database differ."""

import asyncio
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from uuid import UUID

import uvicorn
from django.conf import settings
from django.urls import get_resolver
from kombu.exceptions import OperationalError
from pydantic import BaseModel

from dstackd.celery import app, create_app
from dstackd.command.shutdown import GRACE_SECONDS, Shutdown
from dstackd.command.web_server import WebServer
from dstackd.core.alarms import ring_alarms
from dstackd.core.errors import CannotStart
from dstackd.core.models import Project
from dstackd.monitoring.beat import Beat
from dstackd.monitoring.pulse import Pulse
from dstackd.monitoring.queues import examine_worker
from dstackd.monitoring.readiness import with_readiness
from fleets.link.leases import forget_all_links
from fleets.link.link import Link
from fleets.local import join_local_fleet, local_machine_id
from fleets.models import Instance
from fleets.statuses import InstanceStatus
from runs.attach.address import note_listening_port, port_to_listen_on
from runs.decisions.demand import Demand
from runs.job_specs import JobSpec
from runs.proxy.client_connections import ClientConnection, prepare_for_streams
from runs.specs.run import RunSpec

LOCAL_SET_UP_SECONDS = 30


@dataclass(frozen=True)
class Listeners:
    web: socket.socket
    ssh: socket.socket


def listen(host: str, port: int) -> Listeners:
    """Take the ports before anything else. Requests wait in their backlogs until the server is ready."""
    web = _listen(host, port, "Choose with --host and --port.")
    ssh = _listen(host, port_to_listen_on(port), "It is the SSH endpoint's: choose with DSTACKD_SSH_PORT.")
    note_listening_port(ssh.getsockname()[1])
    return Listeners(web, ssh)


def _listen(host: str, port: int, way_out: str) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, UnicodeError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0].lower().rstrip(".")
        raise CannotStart(f"Cannot listen on {host} port {port}: {cause}. {way_out}") from None


def start_web(shutdown: Shutdown, listeners: Listeners) -> None:
    from dstackd.asgi import application
    from runs.api.runs import ApplyRunBody

    _ = get_resolver().url_patterns  # Loaded now, not by the first request.
    _warm_up(ApplyRunBody)
    prepare_for_streams(listeners.web)
    config = uvicorn.Config(
        with_readiness(application),
        interface="asgi3",
        lifespan="off",
        http=ClientConnection,
        ws="none",  # The proxy passes WebSockets on as bytes.
        log_config=None,
        access_log=False,
        server_header=False,
        forwarded_allow_ips=[str(network) for network in settings.TRUSTED_PROXIES] or None,
        timeout_keep_alive=75,  # Longer than proxies keep theirs, so that they never reuse a closing one.
        timeout_graceful_shutdown=int(GRACE_SECONDS) - 1,
    )
    server = WebServer(config)
    shutdown.spawn("web", lambda: server.run([listeners.web]), stop=server.stop)
    shutdown.spawn("ssh", lambda: _serve_ssh(listeners.ssh))
    _pulse(shutdown).add("web")


def start_worker(shutdown: Shutdown, queues: Sequence[str], main_project: Project) -> None:
    """Start the link and one Celery worker for each queue, so that slow calls never delay fast passes."""
    has_local_fleet = settings.EMBEDDED or settings.LOCAL_BLOCKS is not None
    machine_id = local_machine_id() if has_local_fleet else None
    _start_link(shutdown, main_project, machine_id)
    shutdown.spawn("alarms", ring_alarms)
    shutdown.spawn("prober", lambda: _run_prober(machine_id))
    app.loader.import_default_modules()
    _warm_up()
    for queue in dict.fromkeys(queues):
        # Celery has one event loop for a whole process, so each worker blocks on its connection instead.
        worker = create_app().WorkController(
            hostname=f"{queue}@{socket.gethostname()}",
            queues=[queue],
            pool_cls="threads",
            concurrency=settings.SLOW_THREADS if queue == "slow" else settings.WORKER_THREADS,
            use_eventloop=False,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        shutdown.spawn(f"worker-{queue}", worker.start)
        _pulse(shutdown).add("worker", partial(examine_worker, worker, queue), queue=queue)


def start_beat(shutdown: Shutdown) -> None:
    beat = Beat(app, is_alone=settings.EMBEDDED)
    shutdown.spawn("beat", beat.run, stop=beat.stop)
    _pulse(shutdown).add("beat", beat.examine)


def _warm_up(*models: type[BaseModel]) -> None:
    """Do what the first run would otherwise wait for. Most models are built only once they are used."""
    needed: list[type[BaseModel]] = [RunSpec, JobSpec, Demand, *models]
    for model in needed:
        model.model_rebuild()
    with suppress(OperationalError), app.producer_or_acquire() as producer:
        _ = producer.channel


@cache
def _pulse(shutdown: Shutdown) -> Pulse:
    """One for the process, whatever its roles."""
    pulse = Pulse(is_alone=settings.EMBEDDED)
    shutdown.spawn("pulse", pulse.run, stop=pulse.stop)
    return pulse


def _serve_ssh(listener: socket.socket) -> None:
    from runs.attach.endpoint import serve  # Loaded here, so that the API does not wait for it.

    asyncio.run(serve(listener))


def _run_prober(machine_id: UUID | None) -> None:
    from runs.probes.prober import run_prober  # Loaded here, so that the start does not wait for it.

    run_prober(machine_id)


def _start_link(shutdown: Shutdown, main_project: Project, machine_id: UUID | None) -> None:
    if settings.EMBEDDED:
        forget_all_links()
    instance = machine_id and join_local_fleet(main_project, machine_id, blocks=settings.LOCAL_BLOCKS)
    link = Link(machine_id)
    shutdown.spawn("link", link.run, stop=link.stop)
    if instance:
        _await_set_up(instance, shutdown.requested)


def _await_set_up(instance: Instance, stopping: threading.Event) -> None:
    """A run that came before this would find no room, and fail."""
    deadline = time.monotonic() + LOCAL_SET_UP_SECONDS
    while instance.status == InstanceStatus.PENDING and not stopping.wait(0.01):
        instance.refresh_from_db()
        if time.monotonic() > deadline:
            raise CannotStart(f"The local fleet's agent does not start. {instance.status_message}")
