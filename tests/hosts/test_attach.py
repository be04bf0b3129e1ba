"""Attach to jobs on SSH hosts."""

import os
import signal
from contextlib import ExitStack

import pytest

from tests.hosts.checks import is_running, logins
from tests.hosts.marks import hasty, needs_namespace, patient
from tests.support.api import Api, add_member, latest
from tests.support.attachments import Attachment, exchange
from tests.support.clients import CLIENT_VERSIONS
from tests.support.fleets import SMALL, SshFleet
from tests.support.ports import free_port
from tests.support.researchers import Researcher
from tests.support.waiting import wait_until


@pytest.fixture
def attach():
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Attachment(*arguments, **options))


@patient
def test_a_job_behind_a_jump_host_is_reached_over_one_connection(api, fleet, lab, attach):
    host = lab.host(jump=lab.jump_host(key_type="rsa"), key_type="ecdsa", banner="Hi\n", profile="echo noise")
    fleet.start(host)
    run, before = fleet.hold(env={"WHO": "me"}), logins(host)
    job, noise = attach(api, run), os.urandom(3_000_000)
    logs = job.logs()

    assert job.run("echo $WHO $HOME") == f"me {host.environment['HOME']}\n"
    assert job.attempt("cat", stdin=noise).stdout == noise
    assert logs.recv(30) == b"held\n"
    assert logins(host) == before + 1

    job.stuck_session().vanish()
    wait_until(lambda: not is_running(host, "sleep 500"))

    host.drop_connections()
    assert job.run("echo again") == "again\n"
    fleet.release(run, host)
    assert list(logs) == [b"released\n"]


@patient
def test_a_container_is_entered_as_its_user_and_has_its_own_localhost(api, fleet, lab, attach):
    host = lab.host(engine=True)
    fleet.start(host, blocks=2)
    serve = "echo $DSTACK_RUN_NAME > index.html; httpd -p 127.0.0.1:8000; echo held; sleep 600"
    runs = {
        "one": fleet.submit(serve, name="one", image="busybox", user="app", working_dir="/home/app"),
        "two": fleet.submit(serve, name="two", python="3.11"),
    }
    jobs = {}
    for name, run in runs.items():
        api.wait_for_output(run, b"held")
        jobs[name] = attach(api, run)
        assert exchange(jobs[name].forward(8000), b"GET / HTTP/1.0\r\n\r\n").endswith(f"{name}\n".encode())

    assert jobs["one"].run("whoami; pwd") == "app\n/home/app\n"
    assert jobs["two"].run("python") == "Python 3.11\n"
    assert b"sftp-server: not found" in jobs["one"].call("sftp", *jobs["one"].options, "job").stderr

    shell = jobs["one"].console("job", rows=33, columns=111)
    shell.type("stty size; sleep 500\n")
    shell.expect("33 111")
    wait_until(lambda: is_running(host, "sleep 500"))
    shell.vanish()
    wait_until(lambda: not is_running(host, "sleep 500"))


@patient
def test_members_reach_only_their_own_jobs_and_only_while_they_are_members(api, fleet, lab, attach):
    host = lab.host()
    fleet.start(host)
    (owner, as_owner), (_, as_peer) = add_member(api, "user"), add_member(api, "user")
    run = SshFleet(as_owner).hold()
    assert b"Permission denied" in attach(as_peer, run).attempt("true").stderr
    job = attach(as_owner, run)
    session, admins = (each.console("job", "echo in; exec sleep 500") for each in (job, attach(api, run)))
    session.expect("in\r")
    admins.expect("in\r")

    api.post(f"/api/projects/{api.project}/remove_members", {"usernames": [owner]})

    session.expect("You may no longer attach to this job")
    assert session.wait() == 255
    assert b"Permission denied" in job.attempt("true").stderr
    wait_until(lambda: host.commands().count("sleep 500") == 1)
    assert admins.process.poll() is None
    fleet.release(run, host)


@patient
def test_a_host_that_forbids_forwarding_is_explained(api, fleet, lab, attach):
    host = lab.host()
    fleet.start(host)
    job = attach(api, fleet.hold())
    authorized = host.folder / "run/authorized_keys"
    authorized.write_text(f"restrict {authorized.read_text()}")

    assert b"sshd forbids forwarding" in job.attempt("true").stderr
    assert job.logs().recv(30) == b"held\n"


@patient
def test_a_host_with_another_key_is_not_signed_in_to(api, fleet, lab, attach):
    host = lab.host()
    fleet.start(host)
    job, before = attach(api, fleet.hold()), logins(host)

    host.replace_host_key()

    assert b"Its host key has changed" in job.attempt("true").stderr
    assert logins(host) == before


@patient
@needs_namespace
@pytest.mark.parametrize("version", CLIENT_VERSIONS)
def test_the_client_attaches_to_a_worker_by_job(server, api, fleet, lab, version):
    fleet.start(*lab.hosts(2), placement="cluster")
    run = fleet.submit("echo I am $DSTACK_NODE_RANK; sleep 600", name="pair", nodes=2, resources=SMALL)
    wait_until(lambda: [latest(api.get(run), job)["status"] for job in (0, 1)] == ["running"] * 2)

    with Researcher(version).sign_in(server.url, api.token, api.project) as user:
        user.start("dstack", "attach", "--logs", "--job", "1", "pair").expect("I am 1")
        assert user.run("ssh", "pair-1-0", "echo rank $DSTACK_NODE_RANK").endswith("rank 1\n")


@hasty
def test_either_of_two_web_processes_takes_a_client_and_its_death_leaves_nothing(deploy, lab, attach):
    server, host, port = deploy("production"), lab.host(), free_port()
    server.commands["web-2"] = ["web", "--port", str(port)]
    server.start("web-2")
    fleet = SshFleet(server.api)
    fleet.start(host)
    run = fleet.hold()
    first, second = (
        attach(server.api, run),
        attach(Api.over_http(f"http://127.0.0.1:{port}", server.api.token), run),
    )
    doomed, logs = second.console("job", "echo in; exec sleep 500"), first.logs()
    doomed.expect("in\r")

    server.kill("web-2", number=signal.SIGKILL)

    assert doomed.wait() == 255
    wait_until(lambda: not is_running(host, "sleep 500"))
    first.attempt("touch release")
    assert b"".join(logs) == b"held\nreleased\n"
