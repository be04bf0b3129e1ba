"""What happened on the hosts, by the jobs' own words. The faults add marks of their own between those."""

import threading
from collections import defaultdict
from dataclasses import dataclass
from itertools import count


@dataclass
class Life:
    """Of one submission. `first` and `last` are the positions of its entries among its host's."""

    starts: int = 0
    host: str = ""
    gpus: frozenset[str] = frozenset()  # On a machine that has none, one word stands for its only block.
    first: int = 0
    last: int = 0
    printed_all: bool = False
    met_reboot: bool = False
    met_full_disk: bool = False


def mark(host, *words):
    with (host.tmp / "ledger/entries").open("a") as file:
        print(*words, file=file)


class Ledgers:
    def __init__(self):
        self.lives = defaultdict(Life)  # By the submission's id.
        self.ids = defaultdict(list)  # Of those that have started, by their run's name.
        self.has_met_full_disk = False
        self._offsets, self._full, self._positions = defaultdict(int), set(), count()
        self._reading = threading.Lock()

    def read(self, hosts):
        """Take in what is new."""
        with self._reading:
            for host in hosts:
                if (path := host.tmp / "ledger/entries").exists():
                    with path.open("rb") as file:
                        file.seek(self._offsets[path])
                        lines = [line for line in file if line.endswith(b"\n")]
                    self._offsets[path] += sum(map(len, lines))
                    for line in lines:
                        self.take(host.folder.name, line.decode())

    def take(self, host, line):
        match line.split():
            case ["filled"]:
                self._full.add(host)
                self.has_met_full_disk = True
            case ["freed"]:
                self._full.remove(host)
            case ["rebooted", *job_ids]:
                for job_id in job_ids:
                    self.lives[job_id].met_reboot = True
            case [word, job_id, *details]:
                life = self.lives[job_id]
                life.last = next(self._positions)
                life.met_full_disk |= host in self._full
                life.printed_all |= word == "printed"
                if word == "started":
                    name, gpus = details
                    life.starts += 1
                    life.host, life.gpus, life.first = host, frozenset(gpus.split(",")), life.last
                    self.ids[name].append(job_id)

    def printed(self, name):
        """How many of the run's submissions have printed all."""
        return sum(self.lives[job_id].printed_all for job_id in self.ids.get(name, ()))
