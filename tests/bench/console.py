"""The admin and the API's lists on a large history. Real rows are made first, and then copied in SQL."""

import re
import statistics
import time
from http.cookiejar import CookieJar
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

from tests.bench import load
from tests.bench.figures import Figure
from tests.bench.ssh_hosts import seconds_to_idle
from tests.standins.simulated_hosts import simulated_hosts
from tests.support.deployments import Deployment
from tests.support.fleets import SshFleet
from tests.support.keys import Key
from tests.support.services import Postgres, Redis

RUNS = 100_000
EVENTS_PER_RUN = 10
INSTANCES = 1000
BLOCKS = 8
RUNNING = 2000
QUEUED = 1000
REPEATS = 5

_LINK = re.compile(r'href="(/admin/[^"?#]*)')
_ID = re.compile(r"/([0-9a-f-]{36}|\d+)/")
_QUERIES = [
    "runs/run/?q=run-4711",
    "runs/run/?q=no-such-run",
    "runs/run/?status__exact=failed",
    "runs/run/?o=1",
    "runs/run/?p=1000",
    "runs/job/?q=no-such-run",
    "core/event/?q=run-4711",
    "core/event/?q=no-such-word",
    "core/event/?targets__kind__exact=fleet",
    "fleets/instance/?q=host-47",
]


def console(folder):
    with (
        simulated_hosts(1, Key(folder / "key")) as hosts,
        Postgres(durable=True) as postgres,
        Redis() as redis,
        Deployment.production(folder, postgres, redis, local_blocks=0) as server,
    ):
        api, url = server.api, server.environment["DSTACKD_DATABASE_URL"]
        seconds_to_idle(SshFleet(api), hosts, blocks=BLOCKS)
        finished, _ = (api.wait(api.submit("sleep infinity", name=it), "running") for it in ("old", "live"))
        api.stop(finished)
        api.wait(finished)
        api.submit(name="queued", retry=True, resources={"cpu": 4096})
        token = api.post("/api/users/create", {"username": "member", "global_role": "user"})["creds"]["token"]
        api.post(
            "/api/projects/main/add_members", {"members": [{"username": "member", "project_role": "admin"}]}
        )
        server.kill(*(name for name in server.processes if name != "web"))  # The copies have no hosts.
        for statement in copies():
            postgres.query(statement, url=url)

        yield from api_figures(server)
        for name, secret in ("admin", api.token), ("member", token):
            times = dict(page_times(Visitor(server.url, name, secret)))
            for page in sorted(times, key=times.get, reverse=True)[:6]:
                yield Figure(f"{name}: {_ID.sub('/ID/', page)}", times[page], "ms", at_most=300)
            yield Figure(f"{name}: median of {len(times)} pages", statistics.median(times.values()), "ms")
        assert "Traceback" not in server.log(), server.log()


def api_figures(server):
    client = load.Client(server.url, server.api.token)
    assert len(client.post("/api/runs/list", {"limit": 100})) == 100
    calls = {
        "a run by name": ("/api/project/main/runs/get", {"run_name": f"run-{RUNS // 2}"}, 10),
        "a page of 100 runs": ("/api/runs/list", {"limit": 100}, 100),
        "a page of 100 active runs": ("/api/runs/list", {"limit": 100, "only_active": True}, 100),
    }
    for name, (path, body, target) in calls.items():
        yield Figure(f"{name}, median of 50", median_ms(50, client.post, path, body), "ms", at_most=target)


def median_ms(count, call, *arguments):
    samples = []
    for _ in range(count):
        began = time.perf_counter()
        call(*arguments)
        samples.append((time.perf_counter() - began) * 1000)
    return statistics.median(samples)


class Visitor:
    def __init__(self, url, name, token):
        self._url, self._opener = url, build_opener(ProxyHandler({}), HTTPCookieProcessor(CookieJar()))
        csrf = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', self.read("/admin/login/"))[1]
        form = {"username": name, "password": token, "csrfmiddlewaretoken": csrf}
        assert "/admin/logout/" in self.read("/admin/login/", urlencode(form).encode())

    def read(self, path, form=None):
        try:
            with self._opener.open(self._url + path, form) as response:
                return response.read().decode()
        except HTTPError as error:
            error.add_note(path)
            raise


def page_times(visitor):
    """Of every kind of page that links lead to from the home, and of some searches."""
    waiting, kinds = ["/admin/", *(f"/admin/{query}" for query in _QUERIES)], {"/admin/"}
    while waiting:
        page = waiting.pop(0)
        for link in _LINK.findall(visitor.read(page)):
            if (kind := _ID.sub("/", link)) not in kinds:
                kinds.add(kind)
                waiting.append(link)
        yield page, median_ms(REPEATS, visitor.read, page)


def copy(table, where, count, **columns):
    """Insert `count` copies of a row. `columns` are expressions in `n`."""
    changes = ", ".join(f"'{name}', {value}" for name, value in columns.items())
    return (
        f"INSERT INTO {table} SELECT new.* FROM (SELECT old FROM {table} old WHERE {where} LIMIT 1) found, "
        f"generate_series(1, {count}) n, jsonb_populate_record(found.old, jsonb_build_object({changes})) new"
    )


def made_id(kind, number="n"):
    return f"md5('{kind}' || ({number}))::uuid"


def copies():
    host = {"id": made_id("host"), "name": "'host-' || n", "number": "n", "address": "n", "identity": "n"}
    yield copy("fleets_instance", "true", INSTANCES - 1, **host)
    on_host = made_id("host", f"n % {INSTANCES - 1} + 1")
    for source, name, count in ("old", "run", RUNS), ("live", "live", RUNNING), ("queued", "wait", QUEUED):
        job, job_id = f"name = '{source}-0-0'", made_id(f"{name}-job")
        then = {"submitted_at": "now() - n * interval '5 min'"}
        if source == "old":
            then["finished_at"] = f"{then['submitted_at']} + interval '4 min'"
        yield copy("runs_run", f"name = '{source}'", count, id=made_id(name), name=f"'{name}-' || n", **then)
        if source != "queued":
            allocation = f"id = (SELECT id FROM runs_job WHERE {job})"
            yield copy("fleets_allocation", allocation, count, id=job_id, instance_id=on_host)
            then |= {"allocation_id": job_id, "placed_at": then["submitted_at"]}
        yield copy(
            "runs_job", job, count, id=job_id, run_id=made_id(name), name=f"'{name}-' || n || '-0-0'", **then
        )
    claim = {"id": "-n", "allocation_id": made_id("live-job"), "block": f"n / {INSTANCES - 1}"}
    yield copy("fleets_blockclaim", "true", RUNNING, instance_id=on_host, **claim)
    events, run = RUNS * EVENTS_PER_RUN, f"n % {RUNS} + 1"
    yield copy(
        "core_event",
        "message LIKE 'Run status%'",
        events,
        id=made_id("event"),
        recorded_at="now() - n * interval '30 s'",
    )
    target = {
        "id": "-n",
        "event_id": made_id("event"),
        "subject_id": made_id("run", run),
        "name": f"'run-' || {run}",
    }
    yield copy("core_eventtarget", "kind = 'run'", events, **target)
    yield "VACUUM ANALYZE"
