"""`dstackd up FILE...`"""

import codecs
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.support import migrated
from tests.support.command import only_line, up_and_exit
from tests.support.deployments import Deployment
from tests.support.waiting import wait_until

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


def write_task(folder, name, *commands, extra=""):
    path = folder / f"{name}.dstack.yml"
    lines = "".join(f"  - {command}\n" for command in commands)
    path.write_text(f"type: task\nname: {name}\n{extra}commands:\n{lines}")
    return path


def test_files_run_from_any_folder_and_as_windows_saves_them(tmp_path):
    for module in ("runs", "fleets", "backends", "dstackd"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('the wrong module')")
    windows = write_task(
        tmp_path, "windows", "|\n    printf '<%s>' é\n    printf '<%s>' $GIVEN", extra="env: [GIVEN]\n"
    )
    windows.write_bytes(codecs.BOM_UTF8 + windows.read_bytes().replace(b"\n", b"\r\n"))
    process = up_and_exit(tmp_path, windows.name, variables={"GIVEN": "here"})
    assert (process.returncode, process.stderr) == (0, "Run windows is done.\n")
    assert process.stdout.endswith("\n<é><here>")


def test_the_status_is_that_of_the_first_file_that_fails(tmp_path):
    migrated.add_sqlite_database(tmp_path / "data")
    files = [
        write_task(tmp_path, name, f"echo from {name}", f"exit {status}")
        for name, status in {"good": 0, "bad": 7, "worse": 9}.items()
    ]
    process = up_and_exit(tmp_path, *files, local_blocks=3)
    assert process.returncode == 7, process.stderr
    assert {"from good", "from bad", "from worse"} <= set(process.stdout.splitlines())
    assert "Run bad failed: container_exited_with_error, exit status 7" in process.stderr


def test_a_run_that_finds_no_room_says_why(tmp_path):
    migrated.add_sqlite_database(tmp_path / "data")
    process = up_and_exit(tmp_path, write_task(tmp_path, "huge", "echo", extra="resources: {gpu: 512}\n"))
    assert process.returncode == 1
    assert process.stderr.startswith("Run huge failed: failed_to_start_due_to_no_capacity, ")
    assert "GPU" in process.stderr


def test_without_exit_it_serves_on_and_an_interrupted_run_is_not_repeated(tmp_path):
    gate = tmp_path / "gate"
    path = write_task(tmp_path, "long", "echo started", f"until [ -e {gate} ]; do sleep 0.02; done")
    server = Deployment.embedded(tmp_path)
    server.commands["up"] += [path, "--exit"]
    with server:
        wait_until(lambda: "started" in server.log())
        assert server.kill(number=signal.SIGINT) == [128 + signal.SIGINT]
        server.commands["up"].remove("--exit")
        server.start()
        wait_until(lambda: server.log().count("started") == 2, what="the output so far")
        gate.touch()
        wait_until(lambda: "Run long is done." in server.log())
        assert server.api.wait(server.api.submit())["status"] == "done"
        assert server.api.events().count("Run created with the status submitted") == 2
        assert server.kill(number=signal.SIGTERM) == [0]


def test_following_a_run_outlasts_the_databases_connections(tmp_path, postgres, redis):
    gate, url = tmp_path / "gate", migrated.create_postgres_database(postgres)
    server = Deployment.embedded(tmp_path, database_url=url, redis_url=redis.url)
    server.commands["up"] += [
        "--exit",
        write_task(tmp_path, "long", "echo started", f"until [ -e {gate} ]; do sleep 0.02; done"),
    ]
    with server:
        wait_until(lambda: "started" in server.log())
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        postgres.query(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}", url=url)
        gate.touch()
        assert server.processes["up"].wait(timeout=60) == 0, server.log()


BAD_FILES = {
    "missing": (None, "No such file or directory"),
    "malformed": ("type: task\ncommands: [a\n", "line 3"),
    "an unknown field": ("type: task\ncommands: [a]\ncomands: [b]\n", "comands"),
    "a line break in a field's name": ('type: task\ncommands: [a]\n"two\\nlines": 1\n', "two"),
    "an alias bomb": (ALIAS_BOMB, "alias"),
    "with a repo": ("type: task\ncommands: [ls]\nrepos: [.]", "`repos` needs the dstack client"),
    "with files": ("type: dev-environment\nfiles: [data]", "`files` needs the dstack client"),
    "too large": ("#" * (8 * 2**20 + 1), "over the limit of 8 MiB"),
    "not a run": ("type: fleet\nnodes: 1\n", "this is a fleet, not a run"),
}


@pytest.mark.parametrize(("text", "cause"), BAD_FILES.values(), ids=BAD_FILES.keys())
def test_a_bad_file_is_named_before_anything_starts(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "bad.yml").write_text(text)
    line = only_line(up_and_exit(tmp_path, write_task(tmp_path, "good", "echo"), "bad.yml"))
    assert line.startswith("bad.yml: ")
    assert cause in line
    assert not (tmp_path / "data").exists()


def test_a_variable_that_is_not_text_is_refused_by_name(tmp_path):
    path = write_task(tmp_path, "odd", "echo", extra="env: [GIVEN]\n")
    line = only_line(up_and_exit(tmp_path, path.name, variables={"GIVEN": "\udcff"}))
    assert line == "odd.dstack.yml: the variable GIVEN is not UTF-8 text."


def test_two_files_cannot_name_one_run(tmp_path):
    first = write_task(tmp_path, "twin", "echo 1").rename(tmp_path / "first.yml")
    second = write_task(tmp_path, "twin", "echo 2").rename(tmp_path / "second.yml")
    line = only_line(up_and_exit(tmp_path, first.name, second.name))
    assert line == "second.yml: first.yml names its run 'twin' too. Give each its own name."


def test_one_refused_file_keeps_all_from_running(tmp_path):
    migrated.add_sqlite_database(tmp_path / "data")
    good = write_task(tmp_path, "good", "echo")
    refused = write_task(tmp_path, "refused", "echo", extra="env: [UNSET]\n")
    process = up_and_exit(tmp_path, good.name, refused.name)
    assert only_line(process).startswith("refused.dstack.yml: `env` has no value for UNSET.")
    assert process.stdout == ""
    with closing(sqlite3.connect(tmp_path / "data" / "dstackd.db")) as database:
        assert database.execute("SELECT name FROM runs_run").fetchall() == []
