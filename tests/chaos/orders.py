"""The trial's runs. Each job writes a ledger on its host, so that the checker need not trust dstackd."""

from dataclasses import dataclass

LEDGER = "/tmp/ledger"
RACK, POOL = "rack", "pool"
VOLUMES = ("data-0", "data-1", "data-2")

# Of a thousand runs. A `withdrawn` one is stopped at once, and races its own start.
KINDS = {
    "succeeds": 665,
    "fails": 100,
    "times_out": 20,
    "stopped": 60,
    "aborted": 50,
    "withdrawn": 70,
    "two_nodes": 20,
    "retried": 5,
    "service": 5,
    "on_cloud": 5,
}
_EXITING = ("succeeds", "fails", "two_nodes", "retried", "on_cloud")
_LINES = {0: 30, 5: 40, 500: 25, 20_000: 5}
_SECONDS = {0: 60, 0.1: 15, 0.5: 15, 3: 10}


@dataclass(frozen=True)
class Order:
    name: str
    kind: str
    gpus: int = 1
    lines: int = 0
    seconds: float = 0
    exit_status: int = 0
    instance: str | None = None  # A canary is pinned, and goes before the queue.
    volume: str | None = None

    @classmethod
    def draw(cls, random, number, kinds):
        def pick(weights):
            return random.choices(list(weights), list(weights.values()))[0]

        # Each kind comes once at first, so that a short trial has them all.
        kind = list(kinds)[number] if number < len(kinds) else pick(kinds)
        return cls(
            name=f"{kind.replace('_', '-')}-{number}",
            kind=kind,
            gpus=1 if kind == "service" else random.choice([1, 1, 1, 2]),
            lines=pick(_LINES),
            seconds=0 if kind == "times_out" else pick(_SECONDS),
            exit_status=random.randint(1, 99) if kind in ("fails", "retried") else 0,
            volume=random.choice(VOLUMES) if kind == "on_cloud" else None,
        )

    @property
    def nodes(self):
        return 2 if self.kind == "two_nodes" else 1

    @property
    def exits(self):
        return self.kind in _EXITING

    @property
    def retries(self):
        return self.kind in ("retried", "service")

    def output(self, job_id):
        return "".join(f"{line}\n" for line in [job_id, *range(1, self.lines + 1), "bye"]).encode()

    def spec(self, version=0):
        """A later version has another priority, and a service also other commands."""
        configuration = {
            "type": "task",
            "commands": [self._script(version)],
            "fleets": [POOL if self.volume else RACK],
            "resources": {"cpu": "1..", "memory": "0.1GB..", "disk": "0.01GB..", "gpu": self.gpus},
            "retry": {"on_events": ["no-capacity", *["error"] * self.retries], "duration": "1h"},
            "priority": version,
            "volumes": [{"instance_path": LEDGER, "path": LEDGER, "optional": True}],
        }
        if self.instance:
            configuration |= {"instances": [self.instance], "priority": 100}
        if self.nodes > 1:  # Each node takes a whole host.
            configuration["resources"]["gpu"] = "1.."
        if self.volume:
            configuration |= {"image": "busybox", "resources": {}}
            configuration["volumes"].append(f"{self.volume}:/data")
        configuration |= {
            "times_out": {"max_duration": "2s"},
            "two_nodes": {"nodes": self.nodes},
            "service": {"type": "service", "port": 8000, "replicas": 2, "auth": False},
        }.get(self.kind, {})
        return {"run_name": self.name, "configuration": configuration}

    def _script(self, version):
        end = f"exit {self.exit_status}" if self.exits else "wait"
        if self.kind == "service":
            end = f"""
                mkdir $DSTACK_JOB_ID; echo {version} > $DSTACK_JOB_ID/version
                busybox httpd -f -p $DSTACKD_PORT -h $DSTACK_JOB_ID
            """
        pause = f"sleep {self.seconds}" if self.seconds else ":"
        return f"""
            set -e
            mkdir -p {LEDGER} && cd {LEDGER}
            gpus=${{NVIDIA_VISIBLE_DEVICES:-$CUDA_VISIBLE_DEVICES}}
            echo started $DSTACK_JOB_ID {self.name} ${{gpus:-none}} >> entries
            {"" if self.exits else "while sleep 0.5; do echo alive $DSTACK_JOB_ID >> entries; done &"}
            echo $DSTACK_JOB_ID; seq {self.lines // 2}
            {pause}
            seq {self.lines // 2 + 1} {self.lines}; echo bye
            echo printed $DSTACK_JOB_ID >> entries
            {end.strip()}
        """
