"""A program of its own that does what `runc exec` does: starts a command in a sandbox, and waits for it.

It takes two descriptors. It reads its order from the first. To the second it writes the command's pid on a
line, and a complaint on another if the command cannot start.
"""

import _signal  # Without the enums, which take longer to load than all the rest.
import ctypes
import fcntl
import marshal
import os
import sys
import termios

_CLONE_NEWUSER = 0x10000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _take_identity(uid: int, gid: int) -> None:
    maps = {"setgroups": "deny", "uid_map": f"{uid} {os.getuid()} 1", "gid_map": f"{gid} {os.getgid()} 1"}
    _check(_libc.unshare(_CLONE_NEWUSER))
    for name, text in maps.items():
        os.write(os.open(f"/proc/self/{name}", os.O_WRONLY), text.encode())


def _become(order: dict) -> None:
    os.setsid()
    if order["has_terminal"]:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    if order["identity"] != (os.getuid(), os.getgid()):
        _take_identity(*order["identity"])
    try:
        os.chdir(order["cwd"])
    except OSError as error:
        cause = error.strerror.lower()
        raise OSError(f'chdir to cwd ("{order["cwd"]}") set in config.json failed: {cause}') from None
    for number in _signal.valid_signals():
        if _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, _signal.SIG_DFL)
    program = order["argv"][0]
    places = (
        [program] if "/" in program else [f"{each}/{program}" for each in order["env"]["PATH"].split(":")]
    )
    for place in filter(os.path.exists, places):
        os.execve(place, order["argv"], order["env"])
    cause = f"stat {program}: no such file or directory" if "/" in program else "executable file not found"
    raise OSError(f'exec: "{program}": {cause}')


def main(order_fd: int, report_fd: int) -> int:
    with os.fdopen(order_fd, "rb") as file:
        order = marshal.load(file)
    os.set_inheritable(report_fd, False)
    try:
        for fd in order["namespaces"]:
            _check(_libc.setns(fd, 0))
            os.close(fd)
        if (pid := os.fork()) == 0:
            _become(order)
    except (OSError, ValueError) as error:
        os.write(report_fd, f"{error}\n".encode())
        return 126
    os.write(report_fd, b"%d\n" % pid)
    for fd in (report_fd, 0, 1, 2):
        os.close(fd)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    os._exit(main(*map(int, sys.argv[1:])))
