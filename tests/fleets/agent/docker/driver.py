"""Runs containers through the real agent, and checks that none is left behind."""

from functools import cached_property

from tests.support.waiting import wait_until

IMAGE = "busybox:1.36"
CONTAINER = {
    "image": IMAGE,
    "login": None,
    "user": None,
    "privileged": False,
    "memory_bytes": None,
    "shm_bytes": None,
    "mounts": [],
    "network": "bridge",
    "ports": [],
}
HOLD = "echo ready; sleep 600"


class Docker:
    """Keywords are fields of the workload or of its container."""

    def __init__(self, host, engine):
        self.host, self.engine = host, engine
        host.docker_host = engine.docker_host
        self._volumes = engine.volumes()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release_all()

    @cached_property
    def link(self):
        return self.host.connect()

    def reconnect(self):
        self.link.kill()
        self.link = self.host.connect()
        self.link.sync()

    def start(self, script="true", **fields):
        container = {name: fields.pop(name, default) for name, default in CONTAINER.items()}
        return self.link.start(**{"argv": ["/bin/sh", "-c", script], "container": container} | fields)

    def hold(self, script=HOLD, **fields):
        """Return once the script has printed `ready`."""
        job_id = self.start(script, **fields)
        self.link.read_until(
            lambda: b"ready" in self.link.output[job_id] or self.link.received("ended", job_id)
        )
        assert b"ready" in self.link.output[job_id], (self.link.ended(job_id), self.link.output[job_id])
        return job_id

    def run(self, script="true", **fields):
        job_id = self.start(script, **fields)
        return self.link.ended(job_id), bytes(self.link.output[job_id])

    def output(self, script="true", **fields):
        """Of a job that must succeed."""
        ended, output = self.run(script, **fields)
        assert (ended["ending"], ended["exit_status"]) == ("exited", 0), (ended, output)
        return output.decode()

    def failure(self, ending="no_container", **fields):
        """Why a job did not start."""
        ended, _ = self.run(**fields)
        assert (ended["ending"], ended["started"], ended["exit_status"]) == (ending, False, None), ended
        assert ended["id"] not in self.containers()
        return ended["message"]

    def settings(self, job_id):
        return self.engine.inspect(job_id)["HostConfig"]

    def containers(self):
        return self.engine.containers(f"dstackd.state-dir={self.host.state_dir.resolve()}")

    def release_all(self):
        self.host.allocations.clear()
        self.link.sync()
        wait_until(lambda: not self.containers(), what="the containers to go")
        wait_until(lambda: self.engine.volumes() <= self._volumes, what="their volumes to go")
        wait_until(self.host.is_empty, what="their folders to go")
