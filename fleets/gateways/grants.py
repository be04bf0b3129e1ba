"""The line in a host's authorized_keys by which a gateway may forward to one port, and do nothing else."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from shlex import quote
from uuid import UUID

import asyncssh

from fleets.gateways.keeper.protocol import Hop
from fleets.link import wire
from fleets.link.channel import HostError
from fleets.models import Instance
from fleets.ssh.connection import SshConnection, as_host_error, opening_channel
from fleets.ssh.hosts import Login, Route
from fleets.ssh.keys import public_key_of

EDIT_SECONDS = 30
_MOST_OUTPUT_BYTES = 1024 * 1024

# `port-forwarding` would also let it listen, so it is left a port of no use. The tunnel's session is idle.
_OPTIONS = (
    'restrict,port-forwarding,permitopen="{target}",permitlisten="localhost:1",'
    'pty,command="exec sh -c {session} {mark}"'
)
# It has the mark as an argument, to be found by. The check is for a key that was revoked during the login.
_SESSION = "grep -q $0 ~/.ssh/authorized_keys && echo && cat >/dev/null; :"

# A jump host may have no Python. The file is replaced whole, so that a full disk locks nobody out.
# sshd reads a key only at login, so a connection is ended by its process: the present parent of its session.
_EDIT = """\
end_sessions() {
    for found in $(grep -ls "$mark" /proc/[0-9]*/cmdline); do
        parent=$(sed -n 's/^PPid:[[:space:]]*//p' "${found%/*}/status")
        if grep -qs ^sshd "/proc/$parent/comm" && grep -qs "$mark" "$found"; then kill "$parent"; fi
    done
}
umask 077
mkdir -p "$HOME/.ssh" && cd "$HOME/.ssh" || exit
exec 9<.
if command -v flock >/dev/null; then flock 9; fi
touch authorized_keys && file=$(readlink -f authorized_keys) || exit
draft=$file.$mark
{ grep -av " $mark\\$" "$file" || [ $? = 1 ]; } >"$draft" &&
    { [ -z "$line" ] || printf '%s %s\\n' "$line" "$mark"; } >>"$draft" &&
    mv -f "$draft" "$file" && {
    [ -n "$line" ] || end_sessions 2>/dev/null
    exec echo "$mark is done"
}
rm -f "$draft"
"""


def imposed_key(instance: Instance) -> str | None:
    """A provider's jump host runs no command, and may be made anew. Its one key can only forward to SSH."""
    jump = _providers_jump(instance)
    return jump.key.openssh if jump else None


def grant(instance: Instance, allocation_id: UUID, private_key: str, port: int) -> list[Hop]:
    """Safe to repeat. Raises `HostError`."""
    public = public_key_of(private_key)
    hops: list[Hop] = []
    if jump := _providers_jump(instance):
        hops.append(wire.start(_look_at(jump, _jump_pins(instance))).result())
    for role, route, pins, onward in _stops(instance):
        mark = f"dstackd-{role}-{allocation_id}"
        options = _OPTIONS.format(target=onward or f"localhost:{port}", session=quote(_SESSION), mark=mark)
        hops.append(wire.start(_edit(route, pins, mark, f"{options} {public}")).result())
    return hops


def revoke(instance: Instance, allocation_id: UUID) -> None:
    """Also ends the tunnel that is open. Safe to repeat. Raises `HostError`."""
    for role, route, pins, _ in _stops(instance):
        wire.start(_edit(route, pins, f"dstackd-{role}-{allocation_id}", "")).result()


def _stops(instance: Instance) -> Iterator[tuple[str, Route, dict[str, str], str | None]]:
    """Each with a role of its own, as hosts may share their home folder."""
    route = instance.fallback_route or instance.route
    if route.jump is not None and not instance.is_cloud:
        yield "jump", Route(host=route.jump), _jump_pins(instance), str(route.host)
    yield "replica", route, instance.host_keys, None


def _providers_jump(instance: Instance) -> Login | None:
    return instance.route.jump if instance.is_cloud else None


def _jump_pins(instance: Instance) -> dict[str, str]:
    if "jump" not in instance.host_keys:
        raise HostError("Its jump host is new, and has not been reached yet.")
    return {"host": instance.host_keys["jump"]}


def _as_hop(login: Login, opened: asyncssh.SSHClientConnection) -> Hop:
    key = opened.get_server_host_key()
    assert key is not None
    host_key = key.export_public_key().decode().strip()
    return {"hostname": login.hostname, "port": login.port, "user": login.user, "host_key": host_key}


async def _look_at(login: Login, pins: dict[str, str]) -> Hop:
    async with _signed_in(SshConnection(Route(host=login), pins)) as opened:
        return _as_hop(login, opened)


async def _edit(route: Route, pins: dict[str, str], mark: str, line: str) -> Hop:
    """Leave the file with this line, or none, under the mark."""
    async with _signed_in(connection := SshConnection(route, pins)) as opened:
        connection.step = f"Editing ~/.ssh/authorized_keys on {route.host}"
        script = f"mark={quote(mark)}\nline={quote(line)}\n{_EDIT}".encode()
        with opening_channel():
            shell = await opened.create_process("exec sh -s", stderr=asyncssh.STDOUT, encoding=None)
        with suppress(BrokenPipeError):  # What it has said tells more.
            shell.stdin.write(script)
            shell.stdin.write_eof()
        output = b""
        while len(output) < _MOST_OUTPUT_BYTES and (more := await shell.stdout.read(_MOST_OUTPUT_BYTES)):
            output += more
        if f"{mark} is done" not in (said := output.decode(errors="replace")):
            raise HostError(" ".join(said.split())[-300:] or "It ran no command.")
        return _as_hop(route.host, opened)


@asynccontextmanager
async def _signed_in(connection: SshConnection) -> AsyncIterator[asyncssh.SSHClientConnection]:
    try:
        with as_host_error():
            async with asyncio.timeout(EDIT_SECONDS):
                yield await connection.open()
    except HostError as error:
        raise HostError(f"{connection.step} failed. {error}") from None
    finally:
        connection.close()
