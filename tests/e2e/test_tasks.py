from tests.support.api import latest


def test_a_task_runs_to_done_with_its_output(server):
    run = server.api.wait(server.api.submit("echo one", "echo two >&2"))

    assert (run["status"], run["termination_reason"]) == ("done", "all_jobs_done")
    assert (latest(run)["exit_status"], latest(run)["status_message"]) == (0, "exited (0)")
    assert server.api.logs(run) == b"one\ntwo\n"
