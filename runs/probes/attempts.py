"""One try of one probe, which tells a replica's failure from a failure of the way to it."""

import asyncio
import time
from contextlib import suppress

import asyncssh

from dstackd.core.streams import Reader, Writer, abort
from fleets.agent.visits.guests import CannotVisit, NothingListens
from fleets.doors import Doors
from runs.decisions.probes import ProbeSpec
from runs.probes.claims import Claim
from runs.probes.exchange import CutShort, ProbeFailed, build_request, read_status
from runs.probes.schedule import PORT_CHECK, Finding, Verdict

REACH_SECONDS = 40  # Enough to sign in to a jump host and then the host, and less than a door waits.
PROMPT_SECONDS = 1
_NO_SUCH_PORT = "There is no port 0."


async def attempt(doors: Doors, claim: Claim) -> Finding:
    # Without the query, where a key may be.
    name = f"{claim.probe.method.upper()} {claim.probe.url.partition('?')[0]} " if claim.probe else ""
    try:
        await _Attempt(doors, claim).make()
    except ProbeFailed as error:
        return Finding(Verdict.FAILED, f"{name}{error}")
    except CannotVisit as error:
        if str(error) == str(NothingListens(claim.port)):
            return Finding(Verdict.REFUSED, f"{name}found nothing listening on port {claim.port}")
        return Finding(Verdict.UNKNOWN, str(error))
    return Finding(Verdict.PASSED)


class _Attempt:
    def __init__(self, doors: Doors, claim: Claim) -> None:
        self._doors = doors
        self._claim = claim

    async def make(self) -> None:
        probe, began = self._claim.probe, time.monotonic()
        reader, writer = await self._connect()
        usual_seconds = time.monotonic() - began
        try:
            if probe is not None:
                await self._ask(probe, reader, writer)
        except CutShort:
            await self._check_way(PROMPT_SECONDS + 2 * usual_seconds)
            raise
        finally:
            abort(writer)

    async def _connect(self) -> tuple[Reader, Writer]:
        """A hung replica stops accepting once its backlog is full. But a first wait may be for SSH."""
        seconds = min((self._claim.probe or PORT_CHECK).timeout, REACH_SECONDS)
        for _ in range(2):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    return await self._visit(self._claim.port)
            await self._check_way(REACH_SECONDS)
        raise ProbeFailed(f"got no connection within {seconds} s")

    async def _ask(self, probe: ProbeSpec, reader: Reader, writer: Writer) -> None:
        try:
            async with asyncio.timeout(probe.timeout) as limit:
                writer.write(build_request(probe, self._claim.port))
                status = await read_status(reader, is_head=probe.method == "head")
        except asyncssh.Error:
            raise CannotVisit("The connection to the job's host was lost.") from None
        except OSError:
            late = f"got no full answer within {probe.timeout} s"
            raise CutShort(late if limit.expired() else "had its connection reset") from None
        if not 200 <= status < 300:
            raise ProbeFailed(f"got status {status}")

    async def _check_way(self, seconds: float) -> None:
        """Raise `CannotVisit` unless the host answers. It turns port 0 down without asking the replica."""
        try:
            async with asyncio.timeout(seconds):
                await self._visit(0)
        except TimeoutError:
            raise CannotVisit("The job's host does not answer.") from None
        except CannotVisit as error:
            if str(error) != _NO_SUCH_PORT:
                raise

    async def _visit(self, port: int) -> tuple[Reader, Writer]:
        return await self._doors.visit(self._claim.job_id, {"type": "connect", "port": port})
