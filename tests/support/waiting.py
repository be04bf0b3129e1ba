import time

import psutil

LONGEST_PAUSE_SECONDS = 0.1  # The tests raise it. The benchmarks time their waits.


def wait_until(condition, *, timeout=60, what=None):
    """Return the condition's first true value."""
    began_at = asked_at = time.monotonic()
    while not (value := condition()):
        now = time.monotonic()
        waited, cost = now - began_at, now - asked_at
        if waited > timeout:
            raise TimeoutError(f"gave up after {timeout} s waiting for {what or condition.__qualname__}")
        # Asking takes CPU from whatever is awaited, so a dear question or a long wait is asked less often.
        pause = max(0.005, min(waited / 2, 0.1), waited / 10, 3 * cost)
        time.sleep(min(pause, LONGEST_PAUSE_SECONDS))
        asked_at = time.monotonic()
    return value


def freeze(pid):
    """A process may work on for a moment after SIGSTOP has been sent."""
    process = psutil.Process(pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, what=f"process {pid} to stop")
