"""Keeps the machine in line with the last plan, with or without the server."""

import asyncio
import json
import shutil
from contextlib import suppress
from pathlib import Path

from .certificates import Certificates
from .folder import Folder, write_whole
from .machine import set_up
from .nginx import Nginx
from .nginx_config import Ports, Server
from .programs import Failure
from .protocol import MODEL_HOST, Plan, Report, Site, SiteReport
from .traffic import Traffic

CHECK_SECONDS = 2


class Keeper:
    def __init__(self, folder: Folder, ports: Ports) -> None:
        self.traffic = Traffic(folder, ports.http_number)
        self._folder, self._ports = folder, ports
        self._changed = asyncio.Event()
        self._nginx = Nginx(folder, ports)
        self._certificates = Certificates(folder, self._changed.set)
        self._plan: Plan | None = None
        self._is_set_up = self._is_ready = False
        self._problem = self._disk_problem = ""
        self._rejected: dict[str, str] = {}
        self._served: set[str | None] = set()

    def resume(self) -> None:
        for left in self._folder.tunnels.iterdir():
            if not Path("/proc", left.name.partition("-")[0]).exists():
                shutil.rmtree(left, ignore_errors=True)
        with suppress(OSError, ValueError, LookupError, TypeError):  # The server will send another.
            self._follow(json.loads(self._folder.plan.read_text()))

    def obey(self, plan: Plan) -> Report:
        if self._plan is None or plan["generation"] >= self._plan["generation"]:
            is_stored = self._folder.plan.exists() and not self._disk_problem
            if not is_stored or self._plan is None or _content(plan) != _content(self._plan):
                self._store(plan)
                self._changed.set()
            self._follow(plan)
        return self._report()

    async def converge(self) -> None:
        """Never returns."""
        while True:
            self._changed.clear()
            if self._plan is not None:
                try:
                    await self._take_steps(self._plan)
                    self._problem = ""
                except (Failure, OSError) as error:
                    self._problem = str(error)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), CHECK_SECONDS)

    def _store(self, plan: Plan) -> None:
        try:
            write_whole(self._folder.plan, json.dumps(plan))
            self._disk_problem = ""
        except OSError as error:
            self._disk_problem = f"The gateway cannot store its state: {error.strerror}."

    def _follow(self, plan: Plan) -> None:
        self.traffic.follow(plan)
        self._plan = plan

    async def _take_steps(self, plan: Plan) -> None:
        acme = plan["acme"]
        if not self._is_set_up:
            await set_up(self._folder, needs_acme=acme is not None, lowest_port=self._ports.http_number)
            self._is_set_up = True
        servers = _servers(plan)
        needy = {it.host for it in servers if it.https and acme}
        lacking = {host for host in needy if not self._folder.certificate(host).exists()}
        self._rejected = await self._nginx.serve(servers, is_balanced=plan["is_balanced"])
        self._served = {it.site_id for it in servers if it.host not in {*self._rejected, *lacking}}
        self._is_ready = True
        if acme is not None:
            self._certificates.tend(needy - self._rejected.keys(), acme)

    def _report(self) -> Report:
        assert self._plan is not None
        problems = self._certificates.problems | self._rejected
        sites: dict[str, SiteReport] = {
            site_id: {
                "is_ready": site_id in self._served,
                "problem": problems.pop(_host(pool.site), ""),
                "requests": pool.take_count(),
                "is_awaited": pool.waiting > 0,
            }
            for site_id, pool in self.traffic.pools.items()
        }
        return {
            "generation": self._plan["generation"],
            "is_ready": self._is_ready,
            "problems": list(filter(None, [self._problem, self._disk_problem, *problems.values()])),
            "sites": sites,
            "replicas": {
                replica_id: {"is_serving": tunnel.is_serving, "problem": tunnel.problem}
                for pool in self.traffic.pools.values()
                for replica_id, tunnel in pool.tunnels.items()
            },
        }


def _content(plan: Plan) -> object:
    return {**plan, "generation": 0}


def _host(site: Site) -> str:
    return f"{site['name']}.{site['domain']}"


def _servers(plan: Plan) -> list[Server]:
    has_https = plan["acme"] is not None or plan["is_balanced"]
    domains = sorted({site["domain"] for site in plan["sites"] if site["model"]})
    return [
        *(Server(_host(site), site["id"], site["https"], site["limits"]) for site in plan["sites"]),
        *(Server(f"{MODEL_HOST}.{domain}", None, has_https) for domain in domains),
    ]
