"""A model's `chat_template` is a user's program, so it runs in a process that can be bounded and killed."""

import asyncio
import json
import sys
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from runs.proxy.failures import Failure
from runs.specs.chat_models import TgiModel

IDLE_SECONDS = 60
RENDER_SECONDS = 30  # The process limits its own CPU time to far less.
_PROGRAM = Path(__file__).with_name("template_process.py")
_MAX_LINE_BYTES = 128 * 2**20


class Renderers:
    """One for each service, so that one's template delays no other."""

    def __init__(self) -> None:
        self._by_run: dict[UUID, _Renderer] = {}

    async def render(self, run_id: UUID, model: TgiModel, messages: list[dict[str, str]]) -> str:
        renderer = self._by_run.setdefault(run_id, _Renderer())
        order = {"template": model.chat_template, "eos_token": model.eos_token, "messages": messages}
        renderer.users += 1
        try:
            outcome = await renderer.render(json.dumps(order).encode() + b"\n")
        finally:
            renderer.users -= 1
            if renderer.retirement is not None:
                renderer.retirement.cancel()
            renderer.retirement = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, run_id)
        if "error" in outcome:
            raise Failure(400, f"The `chat_template` of model '{model.name}' failed: {outcome['error']}")
        return outcome["prompt"]

    def _retire(self, run_id: UUID) -> None:
        if not self._by_run[run_id].users:
            self._by_run.pop(run_id).kill()


class _Renderer:
    def __init__(self) -> None:
        self.users = 0
        self.retirement: asyncio.TimerHandle | None = None
        self._turn = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None

    async def render(self, order: bytes) -> dict[str, str]:
        async with self._turn:
            line = b""
            try:
                with suppress(OSError, ValueError):  # A time-out is one too.
                    async with asyncio.timeout(RENDER_SECONDS):
                        line = await self._ask(order)
            finally:
                if not line.endswith(b"\n"):
                    self.kill()
        outcome: dict[str, str] = {"error": "it takes too much time or memory."}
        return json.loads(line) if line.endswith(b"\n") else outcome

    def kill(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.kill()
            self._process = None

    async def _ask(self, order: bytes) -> bytes:
        if self._process is None or self._process.returncode is not None:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", str(_PROGRAM), *sys.path),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                env={},  # The server's holds its secrets.
                limit=_MAX_LINE_BYTES,
            )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._process.stdin.write(order)
        return await self._process.stdout.readline()
