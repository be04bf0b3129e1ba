"""Real jobs, as real processes, embedded and on PostgreSQL and Redis."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.api import latest
from tests.support.deployments import TOKEN

QUEUED = {"on_events": ["no-capacity"]}


def test_a_task_runs_to_done_with_its_output(server):
    run = server.api.wait(server.api.submit("echo one", "echo two >&2"))

    assert (run["status"], run["termination_reason"]) == ("done", "all_jobs_done")
    assert (latest(run)["exit_status"], latest(run)["status_message"]) == (0, "exited (0)")
    assert server.api.logs(run) == b"one\ntwo\n"


def test_the_first_failing_command_ends_the_task_with_its_status(server):
    run = server.api.wait(server.api.submit("echo before", "exit 42", "echo after"))
    assert (run["status"], latest(run)["exit_status"], server.api.logs(run)) == ("failed", 42, b"before\n")


def test_a_job_that_cannot_start_says_why(server):
    run = server.api.wait(server.api.submit(shell="/no/such/shell"))
    assert "Cannot run '/no/such/shell'" in latest(run)["termination_reason_message"]


def test_any_bytes_come_back_exactly(server, tmp_path):
    data = bytes(range(256)) + b"\r\n\n\xff\xfe" + os.urandom(6_000_000)
    (tmp_path / "data").write_bytes(data)
    assert server.api.logs(server.api.wait(server.api.submit(f"cat {tmp_path}/data"))) == data


def test_a_job_sees_its_own_environment_and_none_of_the_servers(server):
    server.api.post("secrets/create_or_update", {"name": "hub", "value": "a '${HOME}' b"})
    env = {"HUB": "${{ secrets.hub }}", "OUT": "/runs/${DSTACK_RUN_NAME}/$RAW"}
    run = server.api.wait(server.api.submit("env -0", name="show-env", env=env, working_dir="~"))

    output = server.api.logs(run).decode()
    seen = dict(entry.split("=", 1) for entry in output.split("\0") if entry)
    assert (seen["HUB"], seen["OUT"], seen["PWD"]) == ("a '${HOME}' b", "/runs/show-env/$RAW", seen["HOME"])
    assert (seen["DSTACK_RUN_ID"], seen["DSTACK_JOB_ID"]) == (run["id"], latest(run)["id"])
    assert {"DSTACK_MPI_HOSTFILE", "DSTACK_NODES_IPS", "DSTACK_WORKING_DIR", "DSTACK_REPO_ID"} < seen.keys()
    assert not [word for word in ("DSTACKD_", "DJANGO", "CELERY", TOKEN) if word in output]


def test_a_stop_reaches_the_trainer_and_lets_it_save(server, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "print('training')\n"
        "signal.sigwait([signal.SIGTERM])\n"
        "print('saving')\n"
        "open(sys.argv[1]).read()\n"
        "print('saved')\n"
    )
    os.mkfifo(tmp_path / "slow-disk")
    run = server.api.submit(f"{sys.executable} {tmp_path}/train.py {tmp_path}/slow-disk", "echo next")
    server.api.wait_for_output(run, b"training")

    server.api.stop(run)
    server.api.wait_for_output(run, b"saving")
    assert server.api.get(run)["status"] == "terminating"
    (tmp_path / "slow-disk").write_text("")

    assert latest(server.api.wait(run))["status_message"] == "stopped"
    assert server.api.logs(run) == b"training\nsaving\nsaved\n"


def test_a_job_that_ignores_a_stop_is_killed_after_stop_duration_or_by_an_abort(server):
    runs = [
        server.api.submit("trap '' TERM", "echo up", "sleep 600", stop_duration=limit) for limit in (1, "off")
    ]
    for run in runs:
        server.api.wait_for_output(run, b"up")

    server.api.stop(*runs)
    assert latest(server.api.wait(runs[0]))["exit_status"] == 137
    assert server.api.get(runs[1])["status"] == "terminating"
    server.api.stop(runs[1], abort=True)
    assert latest(server.api.wait(runs[1]))["status"] == "aborted"


def test_max_duration_ends_the_web_server_under_the_shell_too(server):
    serve = f"setsid {sys.executable} -m http.server --bind 127.0.0.1 0 >/dev/null &"
    run = server.api.wait(server.api.submit(serve, "echo $!", "wait", max_duration=1))
    assert latest(run)["termination_reason"] == "max_duration_exceeded"
    # On a busy machine the second may be over before the shell has begun.
    assert not [pid for pid in server.api.logs(run).split() if psutil.pid_exists(int(pid))]


def test_a_retry_on_the_same_host_really_starts_in_a_clean_folder(server, tmp_path):
    run = server.api.submit(
        "mkdir scratch", f"! mkdir {tmp_path}/tried 2>/dev/null", retry={"on_events": ["error"]}
    )
    run = server.api.wait(run, timeout=60)
    assert [submission["status"] for submission in run["jobs"][0]["job_submissions"]] == ["failed", "done"]


def test_a_burst_queues_for_the_blocks_and_each_task_runs_once(server, tmp_path):
    def submit(number):
        return server.api.submit(f"echo {number} >> {tmp_path}/ran", retry=QUEUED)

    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(submit, range(40)))

    assert {server.api.wait(run)["status"] for run in runs} == {"done"}
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(40))
    (instance,) = server.api.post("/api/instances/list", {"only_active": True})
    assert (instance["status"], instance["busy_blocks"], instance["total_blocks"]) == ("idle", 0, 4)


def test_a_job_that_floods_its_log_holds_up_no_other_and_meets_its_quota(server):
    flood = server.api.submit("yes")
    assert server.api.wait(server.api.submit("echo hi"))["status"] == "done"
    assert latest(server.api.wait(flood))["termination_reason"] == "log_quota_exceeded"
    assert len(server.api.logs(flood)) == 50 * 2**20
