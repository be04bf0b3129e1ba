"""A small client of the REST API, over HTTP or through Django's test client."""

import base64
import http.client
import json
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit
from uuid import uuid4

from tests.support.waiting import wait_until

FINISHED = ("done", "failed", "terminated")


class Unavailable(AssertionError):
    """A 503, as from a process that was frozen until PostgreSQL ended its transaction."""


@dataclass(frozen=True)
class Reply:
    status: int
    content: bytes

    @property
    def json(self):
        return json.loads(self.content)

    @property
    def message(self):
        return self.json["detail"][0]["msg"]

    @property
    def code(self):
        return self.json["detail"][0]["code"]


def task(*commands, name=None, **fields):
    """A run spec."""
    return {
        "run_name": name,
        "configuration": {"type": "task", "commands": list(commands or ["true"]), **fields},
    }


def latest(run, job=0):
    return run["jobs"][job]["job_submissions"][-1]


class Api:
    """A path without a leading slash is under the project."""

    def __init__(self, send, token, project="main"):
        self._send, self.token, self.project = send, token, project

    @classmethod
    def over_http(cls, url, token):
        def send(method, path, body, headers):
            connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
            try:
                connection.request(method, path, body, headers)
                response = connection.getresponse()
                return Reply(response.status, response.read())
            finally:
                connection.close()

        return cls(send, token)

    @classmethod
    def in_process(cls, token):
        from django.test import Client

        def send(method, path, body, headers):
            response = Client().generic(method, path, body, headers.pop("Content-Type"), headers=headers)
            return Reply(response.status_code, response.content)

        return cls(send, token)

    def using(self, *, token=None, project=None):
        return Api(self._send, self.token if token is None else token, project or self.project)

    def request(self, path, body=None, *, headers=None, method="POST"):
        """Bytes go as they are, and anything else as JSON."""
        path = path if path.startswith("/") else f"/api/project/{self.project}/{path}"
        payload = body if isinstance(body, bytes) else json.dumps({} if body is None else body).encode()
        authorization = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        return self._send(
            method, path, payload, {"Content-Type": "application/json", **authorization, **(headers or {})}
        )

    def post(self, path, body=None, **options):
        reply = self.request(path, body, **options)
        if reply.status == 503:
            raise Unavailable(f"{path}: {reply.content[:500]}")
        assert reply.status == 200, f"{path}: {reply.status} {reply.content[:500]}"
        return reply.json

    def refused(self, path, body=None, *, status=400, **options):
        reply = self.request(path, body, **options)
        assert reply.status == status, f"{path}: {reply.status} {reply.content[:500]}"
        return reply

    def plan(self, *commands, **fields):
        return self.post("runs/get_plan", {"run_spec": task(*commands, **fields)})

    def submit(self, *commands, **fields):
        return self.post("runs/apply", {"plan": {"run_spec": task(*commands, **fields)}, "force": False})

    def get(self, run):
        return self.post("runs/get", {"id": run["id"]})

    def find(self, name):
        return self.post("runs/get", {"run_name": name})

    def stop(self, *runs, abort=False):
        self.post("runs/stop", {"runs_names": [run["run_spec"]["run_name"] for run in runs], "abort": abort})

    def wait(self, run, *statuses, timeout=60):
        """Return the run once it has one of the statuses, or has finished."""

        def reached():
            body = {"id": run["id"], "statuses": statuses, "timeout": min(timeout, 10)}
            reply = self.request("runs/wait", body)
            fresh = reply.json if reply.status == 200 else self.get(run)  # Early releases lack the route.
            return fresh["status"] in (*statuses, *FINISHED) and fresh

        return wait_until(
            reached, timeout=timeout, what=f"run {run['run_spec']['run_name']} to be {statuses or FINISHED}"
        )

    def logs(self, run, job=0, submission=-1):
        submission_id = self.get(run)["jobs"][job]["job_submissions"][submission]["id"]
        request = {"run_name": run["run_spec"]["run_name"], "job_submission_id": submission_id, "limit": 1000}
        output = bytearray()
        while True:
            page = self.post("logs/poll", request)
            output += b"".join(base64.b64decode(event["message"]) for event in page["logs"])
            if page["next_token"] is None:
                return bytes(output)
            request["next_token"] = page["next_token"]

    def wait_for_output(self, run, text, job=0):
        wait_until(lambda: text in self.logs(run, job), what=f"the output {text!r}")

    def metrics(self, run, **query):
        """Each metric's values, the latest first."""
        path = f"metrics/job/{run['run_spec']['run_name']}?{urlencode(query)}"
        return {metric["name"]: metric["values"] for metric in self.post(path, b"", method="GET")["metrics"]}

    def events(self, **filters):
        return [event["message"] for event in self.post("/api/events/list", {"ascending": True, **filters})]


def add_project(api):
    """With a name of its own. Return the API in it."""
    other = api.using(project=f"p-{uuid4().hex[:8]}")
    api.post("/api/projects/create", {"project_name": other.project})
    return other


def add_member(api, role):
    """A new user. Return their name, and the API as them."""
    name = f"u-{uuid4().hex[:8]}"
    user = api.post("/api/users/create", {"username": name, "global_role": "user"})
    members = {"members": [{"username": name, "project_role": role}]}
    api.post(f"/api/projects/{api.project}/add_members", members)
    return name, api.using(token=user["creds"]["token"])
