"""An earlier release fills its database and leaves a job running. Today's finds everything whole.

The embedded server's jobs run on its local fleet, and the production server's on an SSH host.
"""

import json
import random
import shutil
import signal
import sqlite3
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import psycopg2
import pytest
from jsonschema import Draft202012Validator

from tests.api.record import RECORD
from tests.support.api import latest, task
from tests.support.attachments import Attachment
from tests.support.code import archive, digest, upload
from tests.support.deployments import Deployment
from tests.support.fleets import SMALL, SshFleet
from tests.support.releases import PACKAGES, RELEASES, packages_imported_from, unpack_release
from tests.support.waiting import wait_until

SECRET = "pässword with $igns"
WEIGHTS = random.Random(0).randbytes(600_000)  # Several pieces of a blob.
READER = ["sha256sum < weights", 'echo "$KEY"', r"printf '\377\0\033[1m'"]
READER_LOG = f"{digest(WEIGHTS)}  -\n{SECRET}\n".encode() + b"\xff\0\x1b[1m"
GATED = [
    "echo started >> starts",
    "seq 1 10000",
    "until [ -e server-is-down ]; do sleep 0.2; done",
    "seq 10001 20000",
    "touch has-printed",
    "until [ -e server-is-back ]; do sleep 0.2; done",
    "seq 20001 30000",
]
GATED_LOG = "".join(f"{number}\n" for number in range(1, 30001)).encode()
# Loops touch their rows, the SSH endpoint takes a free port, and each new agent measures the free disk.
UNSTEADY = {"last_processed_at", "version", "ssh_proxy", "size_mib"}


class UpgradedDeployment(Deployment):
    START_SECONDS = 300  # Each start has many migrations to do.

    @property
    def database_url(self):
        return self.environment.get("DSTACKD_DATABASE_URL")

    @contextmanager
    def serving_release(self, commit):
        """As one process even on PostgreSQL, which writes the same rows for less CPU."""
        tree, commands = self.folder / "release", self.commands
        unpack_release(commit, tree)
        self.commands = {"earlier": ["up", "--port", str(urlsplit(self.url).port)]}
        self.environment["PYTHONPATH"] = str(tree)  # It comes before the editable install.
        self.start()
        assert packages_imported_from(tree) == PACKAGES
        yield
        self.kill(number=signal.SIGTERM)
        self.commands = commands
        del self.environment["PYTHONPATH"]
        shutil.rmtree(tree)

    def bring_trigger_forward(self, run_name):
        url, file = self.database_url, self.data_dir / "dstackd.db"
        with (
            closing(psycopg2.connect(url) if url else sqlite3.connect(file, timeout=60)) as database,
            database,
        ):
            database.cursor().execute(
                "UPDATE runs_run SET resume_at = submitted_at, due_at = submitted_at, version = version + 1 "
                f"WHERE name = '{run_name}'"
            )


class Team:
    """Ada, an admin of two projects, and what she keeps on the server. Two others have lost a token."""

    def __init__(self, admin, key, *, global_role):
        self.admin, self.runs = admin, {}
        token, *self.revoked_tokens = (
            admin.post("/api/users/create", {"username": name, "global_role": role})["creds"]["token"]
            for name, role in (("ada", global_role), ("bob", "user"), ("eve", "user"))
        )
        ada = self.ada = admin.using(token=token)
        ada.post("/api/projects/create", {"project_name": "vision", "is_public": True})
        for project, name, role in (("main", "ada", "admin"), ("vision", "bob", "manager")):
            members = [{"username": name, "project_role": role}]
            admin.post(f"/api/projects/{project}/add_members", {"members": members})
        admin.post("/api/users/refresh_token", {"username": "bob"})
        admin.post("/api/users/delete", {"users": ["eve"]})
        ada.post("/api/users/public_keys/add", {"key": key.public, "name": "laptop"})
        ada.post("secrets/create_or_update", {"name": "key", "value": SECRET})
        repo = {"repo_id": "model", "repo_info": {"repo_type": "remote", "repo_name": "model"}}
        login = {"clone_url": "https://127.0.0.1:1/model", "oauth_token": "t0ken"}
        ada.post("repos/init", repo | {"repo_creds": login})
        self.archive = upload(ada, archive({"weights": WEIGHTS})).json

    def add_runs(self, working_dir):
        """One in each state, on a fleet with one block."""
        ada = self.ada
        assert self.output(self._submit("done", *READER)) == READER_LOG
        assert ada.wait(self._submit("failed", "echo wrong", "exit 3"))["status"] == "failed"
        stopped = self._submit("stopped", "sleep 600")
        wait_until(lambda: ada.metrics(stopped), what="a sample")
        ada.stop(stopped)
        ada.wait(stopped)
        running = self._submit("running", *GATED, working_dir=str(working_dir))
        ada.wait(running, "running")
        ada.wait_for_output(running, b"10000")
        queued = self._submit("queued", *READER)
        wait_until(lambda: ada.get(queued)["status_message"].startswith("waiting"), what="a scheduling pass")
        self._submit("scheduled", *READER, schedule={"cron": "0 0 29 2 *"})

    def replies(self):
        """With their paths. None of them has cause to change while the running job waits."""
        jobs = {name: latest(self.ada.get(self.runs[name]))["id"] for name in ("done", "failed", "stopped")}
        questions = [
            ("/api/users/get_my_user", {}),
            ("/api/users/public_keys/list", {}),
            ("/api/files/get_archive_by_hash", {"hash": self.archive["hash"]}),
            ("secrets/get", {"name": "key"}),
            ("repos/get", {"repo_id": "model", "include_creds": True}),
            ("fleets/list", {}),
            *(("runs/get", {"run_name": name}) for name in self.runs),
            *(("logs/poll", {"run_name": name, "job_submission_id": job}) for name, job in jobs.items()),
        ]
        lists = [f"/api/{kind}/list" for kind in ("users", "projects", "runs", "instances")]
        return [
            *((path, self.admin.post(path)) for path in lists),
            *((path, self.ada.post(path, body)) for path, body in questions),
        ]

    def history(self):
        """Events by their ids and samples by their times, since more of both may come."""
        events, cursor = {}, {}
        while page := self.admin.post("/api/events/list", {"ascending": True, **cursor}):
            events |= {event["id"]: event for event in page}
            cursor = {"prev_recorded_at": page[-1]["recorded_at"], "prev_id": page[-1]["id"]}
        metrics = self.ada.post("metrics/job/stopped?limit=1000", b"", method="GET")["metrics"]
        samples = {
            each["name"]: dict(zip(each["timestamps"], each["values"], strict=True)) for each in metrics
        }
        return {"events": events, "samples": samples}

    def output(self, run):
        """Once its job has succeeded, at the first try."""

        def ended_jobs():
            jobs = self.ada.get(run)["jobs"]
            return jobs and jobs[0]["job_submissions"][-1]["finished_at"] and jobs

        [job] = wait_until(ended_jobs, what=f"the end of {run['run_spec']['run_name']}")
        assert [submission["status"] for submission in job["job_submissions"]] == ["done"], job
        return self.ada.logs(run)

    def _submit(self, name, *commands, **fields):
        fields |= {"env": {"KEY": "${{ secrets.key }}"}, "retry": {"on_events": ["no-capacity"]}}
        spec = task(*commands, name=name, resources=SMALL, **fields)
        spec["file_archives"] = [{"id": self.archive["id"], "path": "weights"}]
        self.runs[name] = self.ada.post("runs/apply", {"plan": {"run_spec": spec}})
        return self.runs[name]


def changes(old, new, where):
    """What is not as it was. A new field is no change, nor are other words for why a run waits."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() - UNSTEADY:
            yield from changes(old[key], new.get(key, "(missing)"), f"{where}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from changes(*pair, f"{where}[{index}]")
    elif old != new and not all(str(value).startswith("waiting") for value in (old, new)):
        yield f"{where}: {old!r:.200} became {new!r:.200}"


def misfits(record, path, reply):
    """A stored spec lacks the fields that came later, and must fit the API's description anyway."""
    route = record["paths"][path if path.startswith("/") else f"/api/project/{{project_name}}/{path}"]
    schema = route["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    for error in Draft202012Validator(schema | {"components": record["components"]}).iter_errors(reply):
        yield f"{path} {error.json_path}: {error.message:.200}"


@pytest.fixture(params=["embedded", "production"])
def server(request, tmp_path_factory):
    """Not started, and without tables."""
    folder, settings = tmp_path_factory.mktemp(request.param), {"migrates": True, "metrics_seconds": 1}
    if request.param == "embedded":
        server = UpgradedDeployment.embedded(folder, local_blocks=1, **settings)
    else:
        services = map(request.getfixturevalue, ("postgres", "redis"))
        server = UpgradedDeployment.production(folder, *services, local_blocks=0, **settings)
        del server.commands["worker-2"]
    yield server
    server.__exit__()


@pytest.mark.parametrize("release", RELEASES, ids=lambda commit: commit[:7])
def test_an_upgrade_loses_nothing_and_disturbs_no_job(server, lab, tmp_path, release):
    key, folder, on_host = lab.new_key(), tmp_path, tmp_path
    with server.serving_release(release):
        # The local fleet is only for global admins.
        team = Team(server.api, key, global_role="user" if server.database_url else "admin")
        if server.database_url:
            SshFleet(team.ada).start(host := lab.host())
            folder, on_host = host.home, host.machine.inside(host.home)
        team.add_runs(on_host)
        replies, history = team.replies(), team.history()
    (folder / "server-is-down").touch()
    wait_until((folder / "has-printed").exists)

    server.start()

    ada, running, record = team.ada, team.runs["running"], json.loads(RECORD.read_text())
    ada.wait_for_output(running, b"20000")
    faults = [*changes(history, team.history(), "history")]
    for (path, old), (_, new) in zip(replies, team.replies(), strict=True):
        faults += [*changes(old, new, path), *misfits(record, path, new)]
    assert not faults, "\n".join(faults)
    for token in team.revoked_tokens:
        ada.using(token=token).refused("/api/users/get_my_user", status=403)
    with Attachment(ada, running, key=key.private) as attachment:  # Through the earlier supervisor's door.
        assert attachment.run("printenv KEY") == f"{SECRET}\n"

    server.bring_trigger_forward("scheduled")
    (folder / "server-is-back").touch()

    assert team.output(running) == GATED_LOG
    assert (ada.wait(running)["status"], (folder / "starts").read_text()) == ("done", "started\n")
    again = ada.post("runs/run_again", {"run_name": "done"})
    for run in (team.runs["queued"], team.runs["scheduled"], again):
        assert team.output(run) == READER_LOG
    assert "Traceback" not in server.log()
