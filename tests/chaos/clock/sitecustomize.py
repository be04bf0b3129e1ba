"""For a process under libfaketime, whose version 0.9.10 fails the system call behind `time.sleep`."""

import threading
import time

time.sleep = lambda seconds: threading.Event().wait(seconds) or None
