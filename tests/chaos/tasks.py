"""The trial's tasks. Each leaves its own account on its host, so that the checker need not trust dstackd."""

from dataclasses import dataclass

LEDGER = "/tmp/ledger"
KINDS = {"succeeds": 60, "fails": 15, "times_out": 5, "stopped": 8, "aborted": 7, "withdrawn": 5}


@dataclass(frozen=True)
class Task:
    name: str
    kind: str
    gpus: int
    lines: int
    seconds: float
    exit_status: int

    @classmethod
    def draw(cls, random, number):
        [kind] = random.choices(list(KINDS), list(KINDS.values()))
        return cls(
            name=f"task-{number}",
            kind=kind,
            gpus=random.choice([1, 1, 1, 2]),
            lines=random.choice([0, 5, 500, 20_000]),
            seconds=random.choice([0, 0.1, 0.5, 3]),
            exit_status=random.randint(1, 99) if kind == "fails" else 0,
        )

    @property
    def output(self):
        return "".join(f"{line}\n" for line in [self.name, *range(1, self.lines + 1), "bye"]).encode()

    @property
    def script(self):
        ends_by_itself = self.kind in ("succeeds", "fails")
        return f"""
            mkdir -p {LEDGER} && cd {LEDGER}
            echo started {self.name} >> entries
            gpus=$(echo "${{NVIDIA_VISIBLE_DEVICES:-$CUDA_VISIBLE_DEVICES}}" | tr , ' ')
            for gpu in $gpus; do echo {self.name} > gpu-$gpu; echo took {self.name} >> entries; done
            check() {{
                for gpu in $gpus; do
                    read -r owner < gpu-$gpu; [ "$owner" = {self.name} ] || echo shared {self.name} >> entries
                done
            }}
            while sleep 0.5; do check; done &
            echo {self.name}; seq {self.lines // 2}
            sleep {0 if self.kind == "times_out" else self.seconds}
            seq {self.lines // 2 + 1} {self.lines}; echo bye
            check; echo printed {self.name} >> entries
            {f"exit {self.exit_status}" if ends_by_itself else "wait"}
        """

    @property
    def fields(self):
        return {
            "name": self.name,
            "resources": {"cpu": "1..", "memory": "0.1GB..", "disk": "0.1GB..", "gpu": self.gpus},
            "retry": {"on_events": ["no-capacity"], "duration": "1h"},
            "max_duration": "2s" if self.kind == "times_out" else None,
            "volumes": [{"instance_path": LEDGER, "path": LEDGER, "optional": True}],
        }
