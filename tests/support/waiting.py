import time

import psutil


def wait_until(condition, *, timeout=60, what=None):
    """Return the condition's first true value."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {timeout} s waiting for {what or condition.__qualname__}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


def freeze(pid):
    """A process may work on for a moment after SIGSTOP has been sent."""
    process = psutil.Process(pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, what=f"process {pid} to stop")
