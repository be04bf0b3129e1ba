"""The proxy under wrk, to replicas on the local fleet and on a real SSH host."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager

import psutil

from tests.bench.figures import Figure
from tests.support.api import FINISHED
from tests.support.deployments import Deployment
from tests.support.fleets import SMALL, SshFleet
from tests.support.lab import Lab
from tests.support.machines import SYSTEM_PATH
from tests.support.proxied import SERVE, Proxied, connect
from tests.support.services import Postgres, Redis
from tests.support.waiting import wait_until

STREAMS = 1000
HOLD_SECONDS = 10
BODY_MIB = 1024
NGINX = """
daemon off; master_process off; pid pid; events {}
http {
    access_log off; keepalive_requests 100000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server { listen 127.0.0.1:PORT; return 200 ok; }
}
"""
REPORT = """
function done(summary, latency)
  local e = summary.errors
  print(string.format('{"requests": %d, "seconds": %f, "failed": %d, "median_us": %d}', summary.requests,
    summary.duration / 1e6, e.connect + e.read + e.write + e.status + e.timeout, latency:percentile(50)))
end
"""
# The proxy would send a failed GET again, and so hide it.
STEADY_POSTS = 'wrk.method = "POST"; wrk.body = "{}"; function delay() return 20 end'


def services(folder):
    with (
        Lab() as lab,
        Postgres(durable=True) as postgres,
        Redis() as redis,
        Deployment.production(folder, postgres, redis) as server,
    ):
        web, fleet = psutil.Process(server.processes["web"].pid), SshFleet(server.api)
        fleet.start(lab.host())
        direct = None
        for way, fleet_name in {"local": "local", "SSH": fleet.name}.items():
            place = {"fleets": [fleet_name], "resources": SMALL}
            with running(server, start_nginx(), env={"NGINX": NGINX}, **place) as service:
                direct = direct or load(f"http://127.0.0.1:{service.configuration['port']}/", {}, 1, 3)
                yield from small_requests(web, service, way, direct)
            with running(server, **place) as service:
                yield from open_streams(web, service, way)
                yield from large_body(web, service, way)
        with running(server, replicas=2, fleets=["local"]) as service:
            yield from changes(service.ready(2))
        assert "Traceback" not in server.log(), server.log()


def start_nginx():
    nginx = shutil.which("nginx", path=SYSTEM_PATH)
    return f'echo "$NGINX" | sed s/PORT/$DSTACKD_PORT/ >conf; exec {nginx} -p . -c conf -e stderr'


@contextmanager
def running(server, *commands, **fields):
    service = Proxied(server.url, server.api, *commands, **fields)
    wait_until(lambda: service.call().status == 200)
    yield service
    service.end()


@contextmanager
def wrk(url, headers, connections, script=""):
    """Runs for as long as the block does. The dictionary has its results afterwards."""
    with tempfile.NamedTemporaryFile("w") as file:
        print(script, REPORT, file=file, flush=True)
        options = ["-t1", f"-c{connections}", "-d1h", "--timeout", "60s", "-s", file.name]
        options += [f"-H{name}: {value}" for name, value in headers.items()]
        with subprocess.Popen(["wrk", *options, url], stdout=subprocess.PIPE) as process:
            try:
                yield (results := {})
            finally:
                process.send_signal(signal.SIGINT)
            results |= json.loads(process.stdout.read().splitlines()[-1])


def load(url, headers, connections, seconds):
    with wrk(url, headers, connections) as results:
        time.sleep(seconds)
    assert results["failed"] == 0 < results["requests"], results
    return results


def small_requests(web, service, way, direct):
    url, is_local = f"{service.url}{service.prefix}/", way == "local"
    added = load(url, service.headers(), 1, 3)["median_us"] - direct["median_us"]
    yield Figure(f"{way}: added latency, median", added, "µs", at_most=2000 if is_local else None)

    with on_one_core(web):
        before = sum(web.cpu_times()[:2])
        results = load(url, service.headers(), 32, 5)
        used = sum(web.cpu_times()[:2]) - before
    rate = results["requests"] / results["seconds"]
    yield Figure(f"{way}: small requests, on one core", rate, "a second", at_least=2000 if is_local else None)
    yield Figure(f"{way}: the web process's CPU for each", used / results["requests"] * 1e6, "µs")


@contextmanager
def on_one_core(process):
    def pin(cores):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, cores)

    cores = process.cpu_affinity()
    pin(cores[-1:])
    yield
    pin(cores)


def open_streams(web, service, way):
    """Each has a body under way in both directions, and is used before and after the wait."""
    before, streams = web.memory_info().rss, []
    with ExitStack() as stack:
        for _ in range(STREAMS):
            connection = stack.enter_context(closing(connect(service.url)))
            connection.putrequest("POST", f"{service.prefix}/mirror")
            for header in service.headers(Transfer_Encoding="chunked").items():
                connection.putheader(*header)
            connection.endheaders(b"1\r\na\r\n")
            streams.append((connection, connection.getresponse()))
        time.sleep(HOLD_SECONDS)
        added = (web.memory_info().rss - before) / 1e6
        for connection, _ in streams:
            connection.send(b"1\r\nb\r\n0\r\n\r\n")
        whole = sum(response.read() == b"ab" for _, response in streams)
    yield Figure(f"{way}: open streams that held for {HOLD_SECONDS} s", whole, "", at_least=STREAMS)
    yield Figure(f"{way}: the memory that they added", added, "MB")


def large_body(web, service, way):
    sizes, piece = [web.memory_info().rss], bytes(2**20)

    def pieces():
        for _ in range(BODY_MIB):
            sizes.append(web.memory_info().rss)
            yield piece

    began = time.monotonic()
    assert service.call("/", "PUT", pieces()).json["size"] == BODY_MIB * 2**20
    yield Figure(f"{way}: a body of 1 GiB, up", BODY_MIB * 2**20 / 1e6 / (time.monotonic() - began), "MB/s")

    began, received = time.monotonic(), 0
    with closing(connect(service.url)) as connection:
        connection.request("GET", f"{service.prefix}/download?mib={BODY_MIB}", headers=service.headers())
        response = connection.getresponse()
        while data := response.read(2**20):
            received += len(data)
            sizes.append(web.memory_info().rss)
    assert received == BODY_MIB * 2**20
    yield Figure(f"{way}: a body of 1 GiB, down", received / 1e6 / (time.monotonic() - began), "MB/s")
    yield Figure(f"{way}: the most memory that they added", (max(sizes) - sizes[0]) / 1e6, "MB", at_most=20)


def changes(service):
    def has_event(words):
        return any(words in message for message in service.api.events(within_runs=[service.run["id"]]))

    def is_down_to(count):
        return [status for status in service.job_statuses() if status not in FINISHED] == ["running"] * count

    steps = {
        "a rolling deployment": ({"commands": ["true", SERVE]}, "Deployment 1 is rolled out", 2),
        "a scale-down": ({"replicas": 1}, "Deployment 2 is rolled out", 1),
        "a failed rollout": ({"commands": ["sleep 1; exit 1"]}, "Rollout of deployment 3 halted", 1),
    }
    for name, (fields, event, count) in steps.items():
        with wrk(f"{service.url}{service.prefix}/", service.headers(), 16, STEADY_POSTS) as results:
            time.sleep(1)
            service.apply(**fields)
            wait_until(lambda event=event, count=count: has_event(event) and is_down_to(count))
            time.sleep(1)
        assert results["requests"] > 100, results
        yield Figure(f"{name}: failed of {results['requests']:,} requests", results["failed"], "", at_most=0)
