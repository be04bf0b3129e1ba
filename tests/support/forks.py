"""Runs a Python script in a fork of an interpreter that has already imported most of what it needs.

Importing is most of what a start of `dstack` or `dstackd` costs. The parent is this file, run alone.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from functools import cache
from importlib import import_module

_PRELOADED = {
    "dstack": "dstack._internal.cli.main dstack.api",
    # Of dstackd itself only what every role loads, so that no role gets by on another's imports.
    "dstackd": """
        asyncssh celery.apps.worker celery.concurrency.thread celery.worker.components celery.worker.consumer
        django.core.handlers.wsgi django.db.backends.postgresql.base django.db.backends.sqlite3.base
        kombu.transport.redis pygments.lexers uvicorn.protocols.http.httptools_impl uvloop
        dstackd.command.commands dstackd.command.main
    """,
}
# The client reads these as it is imported. Each of its forks works in its own home folder.
_PARENTS_ENVIRONMENT = {"HOME": "/proc/self/cwd", "COLUMNS": "400"}
_SETTINGS = "dstackd.settings"
_asking = threading.Lock()


class Fork:
    """Like a `subprocess.Popen` whose streams go to the end of files. `command[0]` is the script.

    With `source`, that code runs in the script's place.
    """

    def __init__(self, command, *, env, cwd, stdout, stderr, source=None):
        self.args, self.returncode = command, None
        place = {"env": env, "cwd": cwd, "stdout": stdout, "stderr": stderr}
        self.pid = self._ask({"command": command, "source": source, **place})

    def poll(self):
        if self.returncode is None:
            self.returncode = self._ask(self.pid)
        return self.returncode

    def wait(self, timeout):
        if self.returncode is None:  # Until then it is not reaped, so the pid is its own.
            with os.fdopen(os.pidfd_open(self.pid)) as ending:
                watch = select.poll()
                watch.register(ending, select.POLLIN)
                watch.poll(timeout * 1000)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def _ask(self, question):
        with _asking:
            parent = _parent_for(self.args[0])
            print(json.dumps(question, default=os.fspath), file=parent.stdin, flush=True)
            answer = parent.stdout.readline()
        assert answer, f"The parent of {self.args[0]} ended with the status {parent.wait()}"
        return json.loads(answer)


def run_forked(command, *, timeout, **options):
    """Return its exit status."""
    process = Fork(command, **options)
    try:
        return process.wait(timeout)
    finally:
        process.send_signal(signal.SIGKILL)


@cache
def _parent_for(script):
    parent = subprocess.Popen(
        # Isolated, so that this folder's modules shadow none.
        [script.with_name("python"), "-I", __file__, script.name],
        env={"PATH": os.environ["PATH"], **_PARENTS_ENVIRONMENT},
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(parent.communicate)
    return parent


def _preload(program):
    """Return the Django settings that were read on the way."""
    gc.disable()
    with warnings.catch_warnings(action="ignore"):
        if program == "dstackd":
            _set_up_django()
        for name in _PRELOADED[program].split():
            import_module(name)
    gc.freeze()
    gc.enable()
    return _forget_settings() if program == "dstackd" else {}


def _set_up_django():
    import django
    from django.db.migrations.loader import MigrationLoader

    os.environ["DJANGO_SETTINGS_MODULE"] = _SETTINGS
    django.setup()
    MigrationLoader(None)


def _forget_settings():
    """Have Django load them afresh. Return those that it has been asked for, but the database's."""
    from django.conf import settings
    from django.db import connections
    from django.utils.functional import empty

    own = vars(sys.modules.pop(_SETTINGS))
    asked = {name: own[name] for name in vars(settings) if name in own and name != "DATABASES"}
    settings._wrapped = empty
    for connection in connections.all(initialized_only=True):  # Models ask it how long a name may be.
        del connections[connection.alias]
    vars(connections).pop("settings")
    connections._settings = None
    return asked


def _has_settings(wanted):
    with suppress(Exception):  # The script itself says what is wrong with them.
        return wanted.items() <= runpy.run_module(_SETTINGS).items()
    return False


def _serve():
    """Answer a call with a pid, and a pid with its exit status or None. Return the call in its child."""
    for question in map(json.loads, sys.stdin):
        if isinstance(question, int):
            has_ended, status = os.waitpid(question, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if has_ended else None
        elif not (answer := os.fork()):
            return question
        print(json.dumps(answer), flush=True)
    os._exit(0)


def _become(settings_read, command, source, env, cwd, stdout, stderr):
    appending = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    for number, (path, flags) in enumerate(
        [(os.devnull, os.O_RDONLY), (stdout, appending), (stderr, appending)]
    ):
        os.dup2(opened := os.open(path, flags, 0o600), number)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    # A fork is too late for the interpreter's own variables, and for settings that imports have used.
    if any(name.startswith(("PYTHON", "LANG", "LC_", "LD_")) for name in env) or (
        settings_read and not _has_settings(settings_read)
    ):
        os.execv(command[0], command)
    time.tzset()
    sys.argv = command
    if source is None:
        runpy.run_path(command[0], run_name="__main__")
    else:
        exec(source, {"__name__": "__main__"})


if __name__ == "__main__":
    _become(_preload(sys.argv[1]), **_serve())
