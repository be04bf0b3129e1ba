"""The SSH endpoint: a part of each web process, on an event loop of its own."""

import asyncio
import logging
import socket

import asyncssh
from django.db import DatabaseError, InterfaceError
from django.utils import timezone

from dstackd.core.async_database import in_database
from dstackd.core.models.installation import host_key_seed
from dstackd.core.ssh_keys import generate_key_pair
from dstackd.core.streams import FAST_CIPHERS
from fleets.doors import Doors
from runs.attach.gate import Gate
from runs.attach.job_server import Means
from runs.attach.logs import OutputNews
from runs.attach.presence import RENEWAL_SECONDS, note_attached
from runs.attach.rights import load_guest_lists

SIGN_IN_SECONDS = 30
KEEPALIVE_SECONDS = 15
KEEPALIVES = 4  # A client that leaves this many unanswered has vanished.

logger = logging.getLogger(__name__)


async def serve(listener: socket.socket) -> None:
    """Serve for good. Connections hold nothing that a sudden end would lose."""
    logging.getLogger("asyncio").addFilter(_is_news)
    options = _server_options(await _host_key_seed())
    means, gates = Means(options, Doors(), OutputNews()), set[Gate]()
    await asyncssh.listen(
        sock=listener, backlog=1024, options=options, server_factory=lambda: Gate(means, gates)
    )
    while True:
        await asyncio.sleep(RENEWAL_SECONDS)
        means.doors.forget_all_but(gate.job_id for gate in gates)
        try:
            if gates:
                await _review(set(gates))
        except (DatabaseError, InterfaceError):
            pass  # Nobody loses a right while it is away.
        except Exception:
            logger.exception("The attached clients cannot be reviewed")


async def _review(gates: set[Gate]) -> None:
    job_ids = {gate.job_id for gate in gates}
    lists = await in_database(load_guest_lists, job_ids)
    for gate in gates:
        gate.review(lists.get(gate.job_id))
    await in_database(note_attached, job_ids, now=timezone.now())


def _is_news(record: logging.LogRecord) -> bool:
    """asyncssh sends a whole window to a client that has just gone, and asyncio warns of each packet."""
    return record.msg != "socket.send() raised exception."


async def _host_key_seed() -> bytes:
    while True:
        try:
            return await in_database(host_key_seed)
        except (DatabaseError, InterfaceError):
            await asyncio.sleep(RENEWAL_SECONDS)  # Nobody could sign in without it anyway.


def _server_options(seed: bytes) -> asyncssh.SSHServerConnectionOptions:
    host_key = generate_key_pair("dstackd", seed=seed).private
    return asyncssh.SSHServerConnectionOptions(
        server_host_keys=[asyncssh.import_private_key(host_key)],
        server_version="dstackd",
        encryption_algs=FAST_CIPHERS,
        compression_algs=None,
        login_timeout=SIGN_IN_SECONDS,
        keepalive_interval=KEEPALIVE_SECONDS,
        keepalive_count_max=KEEPALIVES,
        encoding=None,
        line_editor=False,
        agent_forwarding=False,
        gss_host=None,  # Its default looks this machine's name up.
        x509_trusted_certs=None,
    )
