"""What a container is given."""

import os
import socket
from pathlib import Path

from tests.support.engine import LocalEngine
from tests.support.waiting import wait_until

from ..machine import next_message
from .driver import Docker

MIB = 2**20
WHO_AND_WHERE = 'echo "$(id -u):$(id -g) $HOME $PWD $DSTACK_WORKING_DIR"'


def test_a_job_has_its_user_folder_variables_and_files(docker):
    assert docker.link.hello["host"]["runs_containers"]
    assert docker.output(WHO_AND_WHERE) == "0:0 /root / /\n"
    assert docker.output(WHO_AND_WHERE, working_dir="/a/b c") == "0:0 /root /a/b c /a/b c\n"
    assert docker.output(WHO_AND_WHERE, user="nobody", working_dir="~") == "65534:65534 /home /home /home\n"
    assert docker.output(WHO_AND_WHERE, user="1234:56") == "1234:56 / / /\n"

    script = """
        cat "$HOSTS"; echo "$PATH|$PRICE|${DOCKER_HOST-unset}"
        (: >"$HOSTS") 2>/dev/null || echo read-only
    """
    env = {"PATH": "/opt/bin:${PATH}", "PRICE": "$$5 ü"}
    assert docker.output(script, user="nobody", env=env, files={"HOSTS": "a\nb\n"}).splitlines() == [
        "a",
        "b",
        "/opt/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin|$5 ü|unset",
        "read-only",
    ]


def test_an_image_s_own_settings_stand_unless_the_job_has_others(stand_in):
    def output(script="", **fields):
        return stand_in.output(script, image="test/app:1", **fields)

    assert output(argv=[]) == "entrypoint command\n"
    assert output(argv=["echo", "mine"]) == "mine\n"
    assert output(WHO_AND_WHERE) == "1000:1000 /home/app /srv /srv\n"
    assert output(WHO_AND_WHERE, user="root", working_dir="code") == "0:0 /root /srv/code /srv/code\n"
    assert output('echo "$FLAVOUR ${PATH%%:*}"', env={"FLAVOUR": "${FLAVOUR}y"}) == "minty /opt/app/bin\n"


def test_a_mount_shows_the_host_s_folder_and_makes_a_missing_one(docker, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/data").write_text("kept")
    mounts = [{"source": str(tmp_path / name), "target": f"/mnt/{name}"} for name in ("in", "out")]

    docker.output("cp /mnt/in/data /mnt/out/", mounts=mounts)
    docker.release_all()

    assert [(tmp_path / name / "data").read_text() for name in ("in", "out")] == ["kept", "kept"]


def test_a_job_on_some_blocks_is_held_to_them_and_measured(docker):
    last_cpu = sorted(os.sched_getaffinity(0))[-1]
    limits = {"cpus": [len(os.sched_getaffinity(0)) - 1], "memory_bytes": 256 * MIB, "shm_bytes": 128 * MIB}
    part = docker.hold("grep Cpus_allowed_list /proc/self/status; echo ready; sleep 600", **limits)
    whole = docker.hold(privileged=True)

    assert docker.link.output[part].split()[1] == b"%d" % last_cpu
    names = ("Memory", "MemorySwap", "CpusetCpus", "Privileged")
    assert [docker.settings(part)[name] for name in names] == [256 * MIB, 256 * MIB, str(last_cpu), False]
    assert [docker.settings(whole)[name] for name in names] == [0, 0, "", True]
    assert docker.settings(part)["ShmSize"] == 128 * MIB

    docker.link.sync(sample_seconds=0.1)
    samples = next_message(docker.link, "samples")["samples"]
    assert {sample["id"] for sample in samples} == {part, whole}
    assert all(0 < each["working_set_bytes"] <= each["memory_bytes"] < 64 * MIB for each in samples)


def greeting(port):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        try:
            return connection.recv(100)
        except ConnectionResetError:
            return b""


def test_jobs_on_a_bridge_may_use_the_same_port(docker):
    jobs = {
        name: docker.hold(f"echo ready; while :; do nc -l -p 8000 -e echo {name}; done", ports=[8000])
        for name in ("first", "second")
    }
    docker.reconnect()

    for name, job_id in jobs.items():
        port = docker.link.wait_for("started", job_id)["ports"]["8000"]
        assert wait_until(lambda port=port: greeting(port)) == f"{name}\n".encode()
        [binding] = docker.engine.inspect(job_id)["NetworkSettings"]["Ports"]["8000/tcp"]
        assert binding["HostIp"] == "127.0.0.1"


def test_only_a_job_on_the_host_s_network_shares_it(docker):
    own, script = f"{Path('/proc/self/ns/net').readlink()}\n", "readlink /proc/self/ns/net"
    assert docker.output(script, network="bridge") != own
    assert docker.output(script, network="host", ports=[8000]) == own
    assert docker.link.received("started")[-1]["ports"] == {}


def test_what_cannot_start_says_why(docker):
    assert "unable to find user ghost" in docker.failure(user="ghost")
    assert "invalid" in docker.failure(mounts=[{"source": "/tmp/a:b", "target": "/c"}])
    assert "the host has" in docker.failure("failed_to_start", cpus=[10_000])
    message = docker.failure("failed_to_start", env={"TOKEN": "hush\0"})
    assert message == "An environment variable of the job holds a NUL character."

    ended, output = docker.run(argv=["no-such-program"])
    assert ended["exit_status"] == 127
    assert b"no-such-program" in output


def test_an_engine_that_has_dropped_old_api_versions_is_spoken_to_in_its_own(host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    with LocalEngine(folder, oldest_version="1.44") as engine, Docker(host, engine) as docker:
        assert docker.output("echo hello") == "hello\n"
