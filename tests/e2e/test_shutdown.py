import subprocess
import sys

from dstackd.command import shutdown

STALLED_EXIT = """
import os, runpy, signal, sys, threading
module = runpy.run_path(sys.argv[1])
Shutdown = module["Shutdown"]
Shutdown.exit.__globals__["GRACE_SECONDS"] = 0

def stall():
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait()

shutdown = Shutdown()
shutdown.spawn("part", shutdown.wait, stop=stall)
shutdown.exit(7)
"""


def test_a_process_that_stalls_on_its_way_out_keeps_its_status():
    assert subprocess.run([sys.executable, "-c", STALLED_EXIT, shutdown.__file__], timeout=60).returncode == 7
