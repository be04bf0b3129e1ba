"""SSH fleets through the REST API."""

from contextlib import suppress

from tests.support.waiting import wait_until

SMALL = {"cpu": "1..", "memory": "0.1GB..", "disk": "0.1GB.."}  # The default minimums rule out a test host.


def signal_release(host):
    """Put the file `release` in the folder of each job that runs there as a process."""
    for folder in host.home.glob(".dstackd-agent/*/workloads/*/work"):
        with suppress(FileNotFoundError):  # An earlier job's, which is being removed.
            (folder / "release").touch()


def fleet_spec(name, hosts, *, ssh_config=None, **fields):
    """Each of `hosts` is a lab's host, or an entry of `ssh_config.hosts`."""
    entries = [host if isinstance(host, dict | str) else host.entry() for host in hosts]
    ssh_config = {"hosts": entries, **(ssh_config or {})}
    configuration = {"type": "fleet", "name": name, "ssh_config": ssh_config, **fields}
    return {"configuration": configuration, "profile": {"name": "default"}}


class SshFleet:
    def __init__(self, api, name="rack"):
        self.api, self.name = api, name

    def plan(self, *hosts, **fields):
        return self.api.post("fleets/get_plan", {"spec": fleet_spec(self.name, hosts, **fields)})

    def apply(self, *hosts, **fields):
        current = self.plan(*hosts, **fields)["current_resource"]
        plan = {"spec": fleet_spec(self.name, hosts, **fields), "current_resource": current}
        return self.api.post("fleets/apply", {"plan": plan, "force": False})

    def refused(self, *hosts, **fields):
        plan = {"spec": fleet_spec(self.name, hosts, **fields)}
        return self.api.refused("fleets/apply", {"plan": plan, "force": True}).message

    def start(self, *hosts, **fields):
        """Apply it, and return its instances once all are idle."""
        self.apply(*hosts, **fields)
        return [self.wait(row["instance_num"], status="idle") for row in self.instances()]

    def get(self):
        return self.api.post("fleets/get", {"name": self.name})

    def instances(self):
        return self.get()["instances"]

    def instance(self, number=0):
        """The latest of that number, even if it is terminated."""
        rows = self.api.post("/api/instances/list", {"project_names": [self.api.project]})
        return next(row for row in rows if row["name"] == f"{self.name}-{number}")

    def wait(self, number=0, *, saying="", timeout=60, **fields):
        """Return the instance once it has the fields, and its message has `saying` in it."""

        def reached():
            row = self.instance(number)
            message = row["termination_reason_message"] or ""
            return fields.items() <= row.items() and saying.lower() in message.lower() and row

        try:
            return wait_until(reached, timeout=timeout, what=f"{fields} {saying}")
        except TimeoutError as error:
            error.add_note(f"The instance: {self.instance(number)}")
            raise

    def delete(self):
        self.api.post("fleets/delete", {"names": [self.name]})

    def submit(self, *commands, **fields):
        return self.api.submit(*commands, **{"fleets": [self.name], "resources": SMALL} | fields)

    def run(self, *commands, **fields):
        """Return the output of a task, which must succeed."""
        run = self.api.wait(self.submit(*commands, **fields))
        output = self.api.logs(run).decode().replace("\r\n", "\n")
        assert run["status"] == "done", (run["latest_job_submission"], output)
        return output

    def hold(self, **fields):
        """Start a task that runs until `release`, and return it once it does."""
        run = self.submit("echo held; until [ -e release ]; do sleep 0.05; done; echo released", **fields)
        self.api.wait_for_output(run, b"held")
        return run

    def release(self, run, host):
        """Let a held task end, and check that it ran once, undisturbed."""
        signal_release(host)
        run = self.api.wait(run)
        assert (run["status"], self.api.logs(run).split()) == ("done", [b"held", b"released"])
