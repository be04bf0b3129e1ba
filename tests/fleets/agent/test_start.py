import os
import pwd
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from fleets.agent.environment import DEFAULT_PATH, job_environment

from .driver import FOREVER, Host, Link, workload

BASE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def environment_of(link: Link, **fields: Any) -> dict[str, str]:
    _, output = link.run(argv=["env", "-0"], **fields)
    return dict(entry.split("=", 1) for entry in output.decode().split("\0")[:-1])


def test_output_is_a_terminal_that_does_not_control_the_job(link: Link) -> None:
    script = "[ -t 1 -a -t 2 ] && stty size <&1; readlink /proc/$$/fd/0; cut -d' ' -f7 /proc/$$/stat"
    assert link.run(script)[1] == b"40 120\n/dev/null\n0\n"


def test_the_job_has_no_other_descriptors(link: Link) -> None:
    assert link.run("ls -1 /proc/$$/fd; true")[1] == b"0\n1\n2\n"


def test_signals_and_umask_are_the_usual_ones_whatever_the_agent_s(host: Host) -> None:
    link = host.connect(wrapper=["env", "--ignore-signal", "--block-signal"], umask=0o077)
    _, output = link.run(argv=["grep", "--color=never", "-E", "^(Umask|SigBlk|SigIgn)", "/proc/self/status"])
    umask, blocked, ignored = (int(line.split()[1], 16) for line in output.splitlines())
    libc_signals = 0b11 << 31  # Reserved for threads, and out of any program's reach.
    assert (umask, blocked & ~libc_signals, ignored & ~libc_signals) == (0x022, 0, 0)


def test_the_working_directory_is_created(link: Link, tmp_path: Path) -> None:
    assert link.run("pwd", working_dir=f"{tmp_path}/a/b")[1].decode() == f"{tmp_path}/a/b\n"


def test_the_environment_inherits_nothing(host: Host) -> None:
    link = host.connect(env={"AGENT_SECRET": "x", "HOME": "/elsewhere"})
    environment = environment_of(link)
    [job] = host.allocations
    account = pwd.getpwuid(os.getuid())
    assert environment == {
        "PATH": BASE_PATH,
        "HOME": account.pw_dir,
        "USER": account.pw_name,
        "LOGNAME": account.pw_name,
        "LANG": "C.UTF-8",
        "TERM": "xterm-256color",
        "PAGER": "cat",
        "DSTACK_WORKING_DIR": str(host.folder(job) / "work"),
        "DSTACK_REPO_DIR": str(host.folder(job) / "work"),
        "CUDA_VISIBLE_DEVICES": "",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }


def test_a_user_missing_from_the_password_file_goes_by_number(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(os, "getuid", lambda: 1_999_999_999)
    environment = job_environment(workload(), Path("/job"), {})
    assert (environment["USER"], environment["HOME"]) == ("1999999999", "/job")


EXPANSIONS = {
    "another entry": ({"A": "${B}!", "B": "b"}, "b!"),
    "the base": ({"A": "${LANG}"}, "C.UTF-8"),
    "an entry before the base": ({"A": "${LANG}", "LANG": "C"}, "C"),
    "an unknown name": ({"A": "<${NOPE}>"}, "<>"),
    "itself": ({"A": "${PATH}", "PATH": "${PATH}:/x"}, f"{BASE_PATH}:/x"),
    "itself with no base": ({"A": "${A}x"}, "x"),
    "a cycle": ({"A": "a${B}", "B": "b${A}"}, "ab"),
    "a dollar sign": ({"A": "$${B} ${B}", "B": "$${C}", "C": "c"}, "${B} ${C}"),
    "a stray dollar sign": ({"A": "5$ ${"}, "5$ ${"),
}


@pytest.mark.parametrize(("env", "expected"), EXPANSIONS.values(), ids=EXPANSIONS.keys())
def test_references_expand_in_any_order(env: dict[str, str], expected: str) -> None:
    for ordered in (env, dict(reversed(env.items()))):
        assert job_environment(workload(env=ordered), Path("/job"), {"PATH": DEFAULT_PATH})["A"] == expected


def test_env_reaches_the_job_but_cannot_choose_its_gpus(link: Link) -> None:
    env = {"CUDA_VISIBLE_DEVICES": "7", "SEEN": "é ${CUDA_VISIBLE_DEVICES}", "PATH": "${PATH}:/x"}
    seen = environment_of(link, gpus=[1, 3], env=env)
    assert [seen[name] for name in env] == ["1,3", "é 1,3", f"{BASE_PATH}:/x"]


def test_files_are_found_through_their_variables(link: Link) -> None:
    assert link.run('cat "$HOSTS" "$B"', files={"HOSTS": "a $b\n", "B": "é"})[1].decode() == "a $b\né"


def test_the_job_runs_on_its_cpus(link: Link) -> None:
    usable = sorted(os.sched_getaffinity(0))
    _, output = link.run("grep Cpus_allowed_list /proc/self/status", cpus=[len(usable) - 1])
    assert int(output.split()[1]) == usable[-1]


def test_the_program_is_looked_up_on_the_job_s_path(link: Link, tmp_path: Path) -> None:
    (tmp_path / "train").symlink_to("/bin/bash")
    assert link.run(argv=["train", "-c", "echo hi"], env={"PATH": str(tmp_path)})[1] == b"hi\n"


def test_secrets_reach_neither_the_disk_nor_an_argument_list(host: Host, link: Link) -> None:
    processes = link.processes(link.start(f"echo $PPID; echo $$; {FOREVER}", env={"TOKEN": "hunter2"}), 2)
    assert not any("hunter2" in " ".join(process.cmdline()) for process in processes)
    assert not any(b"hunter2" in path.read_bytes() for path in host.state_dir.rglob("*") if path.is_file())


BAD_STARTS = {
    "no such program": ({"argv": ["no-such\tprogram"]}, "'no-such\\tprogram': No such file"),
    "no command": ({"argv": []}, "no command"),
    "not executable": ({"argv": ["/dev/null"]}, "Permission denied"),
    "bad working directory": ({"working_dir": "/dev/null/x"}, "directory '/dev/null/x': Not a directory"),
    "a NUL in a path": ({"working_dir": "/a\0b"}, "'/a\\x00b'"),
    "too long": ({"env": {"A": "hunter2" * 500_000}}, "Argument list too long"),
    "a NUL in a secret": ({"env": {"A": "hunter2\0"}}, "null byte"),
    "a secret that is not Unicode": ({"env": {"A": "hunter2\ud800"}}, "not valid Unicode"),
    "no such CPU": ({"cpus": [100_000]}, "CPUs [100000]"),
}


@pytest.mark.parametrize(("fields", "cause"), BAD_STARTS.values(), ids=BAD_STARTS.keys())
def test_a_failed_start_names_its_cause(link: Link, fields: dict[str, Any], cause: str) -> None:
    ended, _ = link.run(**fields)
    assert (ended["ending"], ended["started"], ended["exit_status"]) == ("failed_to_start", False, None)
    assert cause in ended["message"]
    assert "hunter2" not in ended["message"]
    link.ping()


def test_a_disk_that_refuses_the_start_does_not_take_the_agent_down(link: Link) -> None:
    limits = resource.prlimit(link.process.pid, resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    ended, _ = link.run()
    assert ended["ending"] == "failed_to_start"
    assert "File too large" in ended["message"]
    resource.prlimit(link.process.pid, resource.RLIMIT_FSIZE, limits)
    assert link.run()[0]["ending"] == "exited"


def test_a_retitled_process_is_no_python_to_pkill_and_keeps_its_arguments() -> None:
    source = (
        "import os, sys; from fleets.agent.procfs import retitle; retitle(b'other');"
        "print(open('/proc/self/comm').read(), open('/proc/self/cmdline').read(), sys.argv, os.environ['A'])"
    )
    told = subprocess.check_output([sys.executable, "-c", source, "own"], env={"A": "b"}, text=True)
    assert told.replace("\0", "").split() == ["other", "other", "['-c',", "'own']", "b"]
