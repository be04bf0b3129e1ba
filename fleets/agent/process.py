"""The process runtime: a workload as a tree of ordinary processes under its supervisor."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

from .code.delivery import Layout, deliver_code
from .code.on_host import HostDestination
from .control import Switchboard
from .environment import DEFAULT_PATH, account_home, job_environment
from .folder import Outcome, WorkloadFolder
from .image import Account, find_account, prepare_in_image
from .polling import NEVER
from .procfs import descendants, list_processes
from .protocol import Workload
from .provisions import cpu_numbers, provide_files
from .runtime import StartFailed, await_clearance, explaining, pause_unless_told, quote
from .terminal import Terminal
from .visits.guests import Guest, LoopbackStream, Stream
from .visits.process_guest import ProcessGuest
from .visits.protocol import Size

_READ_BYTES = 64 * 1024
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None, use_errno=True)


class ProcessTree:
    """Starts a workload. Every descendant of the calling process is taken to be part of it."""

    def __init__(self, workload: Workload, folder: WorkloadFolder, switchboard: Switchboard) -> None:
        user = workload["in_image"]["user"] if "in_image" in workload else None
        self._account = find_account(user) if user else None
        self._environment = _prepare(workload, self._account, folder, switchboard)
        await_clearance(switchboard)
        self.is_alive = True
        self.exit_status: int | None = None
        self.refresh_at = NEVER
        self._terminal = Terminal()
        _adopt_orphans()
        _reset_inheritance()
        self._wakeup_fd = _wake_on_child_exit()
        self._main = _spawn(workload["argv"], self._environment, self._account, self._terminal.job_fd)

    def news_fds(self) -> list[int]:
        return [self._wakeup_fd]

    def refresh(self) -> None:
        os.read(self._wakeup_fd, 4096)
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return
                if pid == self._main.pid and self.exit_status is None:
                    self.exit_status = _shell_status(status)
        except ChildProcessError:
            self.is_alive = False

    def output_fds(self) -> list[int]:
        return [self._terminal.fileno()]

    def read_output(self) -> bytes:
        return self._terminal.read(_READ_BYTES)

    def terminate(self) -> None:
        _signal_descendants(signal.SIGTERM, signal.SIGCONT)

    def kill(self) -> None:
        """May miss a process that is changing its group: repeat while the tree is alive."""
        _signal_descendants(signal.SIGKILL)

    def finish(self) -> bytes:
        return self._terminal.read_rest()

    def explain(self, outcome: Outcome) -> Outcome:
        return outcome

    def enter(self, argv: list[str], terminal: Size | None) -> Guest:
        return ProcessGuest(argv, self._environment, self._account, terminal)

    def connect(self, port: int) -> Stream:
        return LoopbackStream(port)


def _adopt_orphans() -> None:
    if _libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))) != 0:
        raise StartFailed(f"Cannot keep track of the job's processes: {os.strerror(ctypes.get_errno())}.")


def _reset_inheritance() -> None:
    """Undo what the job would take over from whoever started the agent, such as nohup."""
    os.umask(0o022)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # The supervisor needs these two ignored, and Popen restores them for the job.
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def _wake_on_child_exit() -> int:
    read_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return read_fd


def _prepare(
    workload: Workload, account: Account | None, folder: WorkloadFolder, switchboard: Switchboard
) -> dict[bytes, bytes]:
    if not workload["argv"]:
        raise StartFailed("The job has no command.")
    if "in_image" in workload:
        environment = prepare_in_image(workload, account, folder, switchboard)
    else:
        environment = _prepare_on_host(workload, folder, switchboard)
    with explaining(f"Cannot run {quote(workload['argv'][0])}"):
        # Encoded here, since the agent's locale may not be the job's UTF-8.
        return {name.encode(): value.encode() for name, value in environment.items()}


def _prepare_on_host(workload: Workload, folder: WorkloadFolder, switchboard: Switchboard) -> dict[str, str]:
    """Take on the job's working folder and CPUs, put its code in place, and return its environment."""
    given = workload["working_dir"] or ""
    home = account_home(fallback=folder.work)
    # An absolute path replaces the folder.
    cwd = home / given[2:] if (given + "/").startswith("~/") else folder.work / given
    with explaining(f"Cannot use the working directory {quote(str(cwd))}"):
        cwd.mkdir(parents=True, exist_ok=True)
        os.chdir(cwd)
    provided = provide_files(workload, folder, seen_as=folder.files, path=DEFAULT_PATH)
    if workload["cpus"] is not None:
        os.sched_setaffinity(0, cpu_numbers(workload["cpus"]))
    layout = Layout(PurePosixPath(cwd), PurePosixPath(home))
    if workload["code"]:
        destination = HostDestination(layout, folder, partial(pause_unless_told, switchboard))
        deliver_code(workload["code"], destination, folder, switchboard)
    provided["DSTACK_REPO_DIR"] = str(layout.repo_dir(workload["code"]))
    return job_environment(workload, cwd, provided)


def _spawn(
    argv: list[str], environment: dict[bytes, bytes], account: Account | None, terminal_fd: int
) -> subprocess.Popen[bytes]:
    with explaining(f"Cannot run {quote(argv[0])}"):
        return subprocess.Popen(
            [argument.encode() for argument in argv],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=terminal_fd,
            stderr=terminal_fd,
            start_new_session=True,
            preexec_fn=account.assume if account else None,
        )


def _shell_status(wait_status: int) -> int:
    return 128 + os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else os.WEXITSTATUS(wait_status)


def _signal_descendants(*numbers: int) -> None:
    # By group, which also reaches a child forked since the listing. The job has its own session,
    # so its groups hold no other process.
    for group in {process.group for process in descendants([os.getpid()], list_processes())}:
        if group > 0:  # A process that is being reaped shows none.
            with suppress(ProcessLookupError, PermissionError):
                for number in numbers:
                    os.killpg(group, number)
