"""Services of `web_replica.py`, called through a real server's proxy."""

import http.client
import json
import os
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode, urlsplit
from uuid import uuid4

from tests.support.api import Reply
from tests.support.ports import free_ports
from tests.support.waiting import wait_until

SOURCE = Path(__file__).with_name("web_replica.py").read_text()
SERVE = 'exec python3 -c "$SOURCE" $DSTACKD_PORT'


@dataclass(frozen=True)
class Answer(Reply):
    headers: http.client.HTTPMessage


def connect(url):
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)


def fetch(url, target, method="GET", body=None, headers=None):
    with closing(connect(url)) as connection:
        connection.request(method, target, body, headers or {})
        response = connection.getresponse()
        return Answer(response.status, response.read(), response.headers)


class Proxied:
    """It is submitted at once. A header that is None is left out."""

    def __init__(self, url, api, *commands, **fields):
        self.url, self.api, self.name = url, api, f"s-{uuid4().hex[:8]}"
        self.prefix = f"/proxy/services/{api.project}/{self.name}"
        base = {"type": "service", "port": free_ports(), "env": {"SOURCE": SOURCE}, "stop_duration": 1}
        self.configuration = base | {"commands": list(commands or [SERVE])}
        self.apply(**fields)

    def apply(self, **fields):
        self.configuration |= fields
        spec = {"run_name": self.name, "configuration": self.configuration}
        self.run = self.api.post("runs/apply", {"plan": {"run_spec": spec}, "force": True})

    def call(self, path="/", method="GET", body=None, *, url=None, **headers):
        return fetch(url or self.url, self.prefix + path, method, body, self.headers(**headers))

    def headers(self, **headers):
        headers = {"Authorization": f"Bearer {self.api.token}"} | headers
        return {name.replace("_", "-"): value for name, value in headers.items() if value is not None}

    def raw(self, text, method="GET", tag="", **headers):
        """Have the replica answer with these very bytes."""
        return self.call(f"/raw?{urlencode({'text': text, 'tag': tag})}", method, **headers)

    def seen(self, what):
        return self.call("/seen").json.get(what, 0)

    def ready(self, count=1, *, url=None):
        """Wait until that many replicas answer."""
        found = set()

        def all_answer():
            if (answer := self.call(url=url)).status == 200:
                found.add(answer.json["job"])
            return len(found) >= count

        try:
            wait_until(all_answer, what=f"{count} replicas of {self.name}")
        except TimeoutError as error:
            error.add_note(f"{self.call().content} {self.api.logs(self.run)}")
            raise
        return self

    @contextmanager
    def events(self, gate="", *, url=None):
        """An open stream whose first event has come. It has the `replica` that sent it."""
        with closing(connect(url or self.url)) as connection:
            connection.request("GET", f"{self.prefix}/events?gate={gate}", headers=self.headers())
            with connection.getresponse() as response:
                assert response.status == 200, response.read()
                response.replica = json.loads(response.readline().removeprefix(b"data:"))
                response.readline()
                yield response

    def job_statuses(self):
        return sorted(job["job_submissions"][-1]["status"] for job in self.api.get(self.run)["jobs"])

    def end(self):
        self.api.stop(self.run, abort=True)
        self.api.wait(self.run)


def is_running(pid):
    return os.access(f"/proc/{pid}", os.F_OK)
