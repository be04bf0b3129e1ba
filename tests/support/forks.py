"""Runs a Python script in a fork of an interpreter that has already imported most of what it needs.

Importing is most of what a start of `dstack` or `dstackd` costs. The parent is this file, run alone.
"""

import atexit
import gc
import json
import os
import pkgutil
import runpy
import select
import signal
import subprocess
import sys
import threading
import time
import zoneinfo
from functools import cache
from importlib import import_module

# A name that ends in a dot stands for each module of that package.
_PRELOADED = {
    "dstack": """
        git paramiko questionary requests rich.markdown rich_argparse
        dstack._internal.core.models. dstack._internal.server.schemas.
    """,
    "dstackd": """
        asyncssh celery.app.base celery.beat celery.worker.consumer celery.apps.worker cron_descriptor crontab
        cryptography.fernet django.contrib.admin django.core.handlers.wsgi django.core.management
        django.db.backends.postgresql.base django.db.backends.sqlite3.base django.db.migrations.executor
        django.template.defaulttags django.test kombu.transport.redis pygments.lexers requests
        uvicorn.protocols.http.httptools_impl uvloop yaml
        backends.capabilities backends.market fleets.agent.protocol
        fleets.decisions. fleets.specs. runs.decisions. runs.specs.
    """,
}
_asking = threading.Lock()
_kept = []


class Fork:
    """Like a `subprocess.Popen` whose streams go to the end of files. `command[0]` is the script."""

    def __init__(self, command, *, env, cwd, stdout, stderr):
        self.args, self.returncode = command, None
        self.pid = self._ask({"command": command, "env": env, "cwd": cwd, "stdout": stdout, "stderr": stderr})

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
        env={"PATH": os.environ["PATH"], "HOME": "/nonexistent"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(parent.communicate)
    return parent


def _preload(program):
    gc.disable()
    for name in _PRELOADED[program].split():
        module = import_module(name.removesuffix("."))
        for member in pkgutil.iter_modules(module.__path__, name) if name.endswith(".") else ():
            import_module(member.name)
    if program == "dstackd":
        _kept.extend(map(zoneinfo.ZoneInfo, zoneinfo.available_timezones()))  # Beat's models read them all.
        assert not sys.modules["django.conf"].settings.configured, "Each fork has settings of its own."
    else:  # These look at the home folder or the terminal as they are imported.
        assert not sys.modules.keys() & {"dstack._internal.cli", "dstack._internal.core.services.repos"}
    gc.freeze()
    gc.enable()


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


def _become(command, env, cwd, stdout, stderr):
    appending = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    for number, (path, flags) in enumerate(
        [(os.devnull, os.O_RDONLY), (stdout, appending), (stderr, appending)]
    ):
        os.dup2(opened := os.open(path, flags, 0o600), number)
        os.close(opened)
    os.chdir(cwd)
    os.environ.update(env)
    time.tzset()
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    _preload(sys.argv[1])
    _become(**_serve())
