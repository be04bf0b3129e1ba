"""Tasks on two SSH hosts: SSH between the nodes, MPI and torchrun."""

import shlex
import shutil
from pathlib import Path

import pytest

from tests.hosts.marks import needs_namespace, patient
from tests.support.api import latest
from tests.support.clients import CLIENT_VERSIONS, REPOSITORY, Client
from tests.support.fleets import signal_release
from tests.support.waiting import wait_until

pytestmark = [patient, needs_namespace]

HOLD = "echo held; until [ -e release ]; do sleep 0.05; done"
# Runs a command on a terminal of 30 by 100, and makes that 40 by 120 once the command has printed a line.
RESIZE = """
import os, pty, sys, termios
pid, fd = pty.fork()
if pid == 0:
    termios.tcsetwinsize(0, (30, 100))
    os.execvp(sys.argv[1], sys.argv[1:])
lines = os.fdopen(fd)
print(lines.readline(), end="")
termios.tcsetwinsize(fd, (40, 120))
print(lines.readline(), end="")
"""


def submit(fleet, script, *, worker="sleep 600", **fields):
    """The master runs `script`, with the other node's address in `$other`."""
    return fleet.submit(
        "for other in $DSTACK_NODES_IPS; do :; done",
        f"if [ $DSTACK_NODE_RANK = 0 ]; then set -e\n{script}\nelse {worker}; fi",
        **{"nodes": 2, "stop_criteria": "master-done"} | fields,
    )


def lines(fleet, run, job=0):
    """The output of a run that must succeed."""
    run = fleet.api.wait(run, timeout=180)  # Four processes may have to import torch.
    output = fleet.api.logs(run, job).decode()
    assert run["status"] == "done", (output, [latest(run, number) for number in range(2)])
    return output.replace("\r", "").splitlines()


def wait_until_idle(*hosts):
    """Only the agent's own connection and process are left, and no folder of a job."""

    def leftovers(host):
        sessions = host.select(lambda process: process.name().startswith("sshd"))
        folders = [path for path in host.files() if path.parent.name in ("workloads", "trash")]
        return sessions[3:] + host.commands()[1:] + folders  # The listener, and two for a connection.

    for host in hosts:
        try:
            wait_until(lambda host=host: not leftovers(host), what="an idle host")
        except TimeoutError as error:
            error.add_note(f"Left: {leftovers(host)}")
            raise


@pytest.fixture
def hosts(fleet, lab):
    """The master's, then the worker's."""
    hosts = lab.hosts(2)
    fleet.start(*hosts, placement="cluster")
    return hosts


def test_the_torchrun_example_sums_across_two_hosts(server, api, fleet, lab, tmp_path):
    # Debian 12's torchrun cannot parse its own default for these. Naming an absent rank means the same.
    env = {"PET_REDIRECTS": "9:1", "PET_TEE": "9:1"}
    env["RES_OPTIONS"] = "attempts:0"  # torch looks up every address, and the lab has no name server.
    fleet.start(*lab.hosts(2), placement="cluster", env=env)
    client = Client(CLIENT_VERSIONS[0], tmp_path).sign_in(server.url, api.token, api.project)
    shutil.copytree(REPOSITORY / "examples/torchrun", tmp_path, dirs_exist_ok=True)

    small = ("--cpu", "1..", "--memory", "0.1GB..", "--disk", "0.1GB..")
    client.cli("apply", "-d", "-y", "-f", "all-reduce.dstack.yml", *small)

    lines(fleet, api.find("all-reduce"))
    for job in range(2):
        assert f"rank {job} of 2: the sum is 3" in client.cli("logs", "all-reduce", "--job", str(job))


def test_mpirun_starts_a_rank_in_each_job_also_after_an_upgrade(api, fleet, hosts):
    report = "echo rank $OMPI_COMM_WORLD_RANK in job $DSTACK_NODE_RANK on $(hostname)"
    mpirun = f"mpirun --hostfile $DSTACK_MPI_HOSTFILE -N 1 sh -c '{report}'"
    run = submit(fleet, f"{HOLD}; {mpirun}", startup_order="workers-first")
    api.wait_for_output(run, b"held")
    [bundle] = hosts[1].home.glob(".dstackd-agent/*/*.pyz")
    bundle.unlink()  # As an upgrade of the agent does.

    signal_release(hosts[0])

    expected = [f"rank {rank} in job {rank} on {host.folder.name}" for rank, host in enumerate(hosts)]
    assert sorted(lines(fleet, run)[1:]) == expected
    wait_until_idle(*hosts)


def test_ssh_runs_commands_and_terminals_in_the_other_job(fleet, hosts):
    watch = "trap 'stty size; exit' WINCH; sleep 600 & size=$(stty size); echo $size; wait"
    script = f"""
        ssh $other 'echo $DSTACK_NODE_RANK $GREETING; [ "$PWD" = "$DSTACK_WORKING_DIR" ]'
        ssh $other ssh $DSTACK_MASTER_NODE_IP printenv DSTACK_NODE_RANK
        ssh $other 'echo out; echo err >&2; exit 7' 2>&1 >/dev/null || echo $?
        printf 'caf\\351\\0' | ssh somebody@$other od -An -tx1
        echo 'tty; exit 3' | ssh -T $other || echo $?
        ssh $other yes | head -1
        python3 -c "$RESIZE" ssh -qt $other {shlex.quote(watch)}
        echo 'echo $TERM >term; exit' | TERM=vt100 ssh -tt $other >/dev/null 2>&1
        ssh $other cat term
    """

    run = submit(fleet, script, env={"GREETING": "hello", "RESIZE": RESIZE})

    expected = ["1 hello", "0", "err", "7", " 63 61 66 e9 00", "not a tty", "3", "y", "30 100", "40 120"]
    assert lines(fleet, run) == [*expected, "vt100"]


def test_files_are_copied_between_root_and_a_user_with_an_awkward_home(fleet, lab):
    home = "/home/lab/it's 100% mine"
    hosts = lab.hosts(2, environment={"HOME": home})
    for host in hosts:
        (host.home / Path(home).name).mkdir()
        host.machine.give_to_user(host.home / Path(home).name)
        for folder in (host.home, host.home / Path(home).name):
            (folder / ".bashrc").write_text("echo Welcome; echo to the lab >&2")
    (hosts[1].home / ".ssh").mkdir()
    (hosts[1].home / ".ssh/config").write_text("Host *\n  User nobody\n  Port 1\n  ProxyCommand false\n")
    fleet.start(hosts[0].entry(user="root"), hosts[1], placement="cluster")
    script = """
        head -c 3000000 /dev/urandom >sent
        scp -q sent "$other:by scp"
        echo 'rename "by scp" by-sftp' | sftp -b - $other >/dev/null
        ssh $other rsync by-sftp $DSTACK_MASTER_NODE_IP:by-rsync
        scp -qO by-rsync $other:by-old-scp
        ssh $other cat by-old-scp | cmp sent
        ssh $other "whoami; ssh $DSTACK_MASTER_NODE_IP whoami"
    """

    assert lines(fleet, submit(fleet, script)) == ["lab", "root"]


def test_a_port_that_is_taken_is_named_and_the_held_node_never_starts(api, fleet, hosts):
    listen = "import signal, socket; s = socket.create_server(('', 10022)); print('taken'); signal.pause()"
    hosts[1].start_daemon("python3", "-uc", listen)
    wait_until(lambda: "taken" in hosts[1].log())

    run = api.wait(submit(fleet, "echo started", startup_order="workers-first"))

    assert (run["status"], latest(run, 1)["termination_reason"]) == ("failed", "ports_binding_failed")
    cause = f"{hosts[1].address} port 10022, for SSH between the nodes: address already in use"
    assert cause in latest(run, 1)["termination_reason_message"]
    assert api.logs(run) == b""
    wait_until_idle(hosts[0])


def test_the_task_straight_after_a_failure_gets_the_port_and_refuses_the_earlier_key(api, fleet, hosts):
    script = """cp "${PATH%%:*}/../key" ~/earlier-key; ssh $other 'echo held; sleep 600'"""
    failing = submit(fleet, script, worker=f"{HOLD}; exit 1")
    api.wait_for_output(failing, b"held")
    options = "-F none -p 10022 -o BatchMode=yes -o UserKnownHostsFile=/dev/null -o StrictHostKeyChecking=no"
    script = f"ssh $other echo again; ! /usr/bin/ssh {options} -i ~/earlier-key $other true"
    queued = submit(fleet, script, retry={"on_events": ["no-capacity"]})

    signal_release(hosts[1])

    again, *_, refusal = lines(fleet, queued)
    assert (api.get(failing)["status"], again) == ("failed", "again")
    assert "Permission denied (publickey)" in refusal


def test_a_client_that_vanishes_and_a_stop_leave_nothing(api, fleet, hosts):
    script = """
        ssh $other 'nohup sleep 601 >/dev/null 2>&1 &'
        ssh $other sleep 602 & ssh -tt $other sleep 603 </dev/zero >/dev/null &
        ssh $other sleep 604 & ssh -N $other & sleep 600
    """
    run = submit(fleet, script)

    def sleeps():
        return {int(line.split()[1]) for line in hosts[1].commands() if line.startswith("sleep ")}

    wait_until(lambda: sleeps() == {600, 601, 602, 603, 604})
    for client in hosts[0].select(lambda process: process.cmdline()[-1:] in (["602"], ["603"])):
        client.kill()
    wait_until(lambda: sleeps() == {600, 601, 604}, what="the sessions to end")

    api.stop(run)

    assert api.wait(run)["status"] == "terminated"
    wait_until_idle(*hosts)


def test_containers_reach_each_other_with_no_sshd_in_the_image(api, fleet, lab):
    hosts = lab.hosts(2, engine=True)
    fleet.start(*hosts, placement="cluster")
    # The image is only BusyBox, so it borrows OpenSSH's client.
    volumes = [f"{path}:{path}" for path in ("/usr", "/lib", "/lib64") if Path(path).exists()]
    script = """
        ssh $other 'echo $DSTACK_NODE_RANK $(whoami) $PWD $FLAVOUR'
        echo copied >/tmp/note; scp -q /tmp/note $other:/tmp/copy; ssh $other cat /tmp/copy
        ssh -fN $other
        ssh $other touch /tmp/release || true
        echo held; sleep 600
    """
    worker = "until [ -e /tmp/release ]; do sleep 0.05; done"

    run = submit(fleet, script, worker=worker, image="test/app", volumes=volumes)

    api.wait_for_output(run, b"held")
    assert api.logs(run).splitlines()[:2] == [b"1 app /srv mint", b"copied"]
    wait_until_idle(hosts[1])  # Though the master has not hung up.
