"""A host as the loops see it: it obeys what the link would send, and reports when it can."""

from fleets.link.intent import as_assignments, load_intent
from fleets.link.observations import store_reports
from fleets.link.reports import Ended, Started
from fleets.models import Instance

GPUS = 2


class Host:
    def __init__(self, estate, link):
        self.estate, self.link = estate, link
        self.row = estate.add_host(blocks=GPUS, gpus=GPUS, cluster=True, docker=True)
        self.running = {}  # The GPUs of each workload.
        self._known, self._started = set(), set()
        self._reports, self._sent = [], 0
        self._set_link(link)

    def sync(self):
        if self.is_silent:
            return
        assignments = as_assignments(load_intent([self.row.id])[self.row.id])
        self._known &= assignments.keys()
        self.running = {key: gpus for key, gpus in self.running.items() if key in assignments}
        for key, assignment in sorted(assignments.items()):
            if key in self._known and key not in self.running:
                continue
            if assignment["desired"] in ("stop", "kill"):
                self.end(key, "stopped", 143)
            elif assignment["desired"] == "run" and key not in self.running:
                self._start(key, assignment["workload"]["gpus"])
        self._send(self._reports[self._sent :])
        self._sent = len(self._reports)

    def end(self, key, ending, exit_status):
        started = self.running.pop(key, None) is not None
        self._known.add(key)
        self._reports.append(
            Ended(id=key, ending=ending, started=started, exit_status=exit_status, message="")
        )

    def reboot(self):
        for key in list(self.running):
            self.end(key, "lost", None)

    def repeat(self):
        """As from a link that has lost its lease, and wakes."""
        self._send(self._reports[: self._sent])

    def fall_silent(self):
        self._set_link(None)

    def come_back(self):
        if self.is_silent:
            self._set_link(self.link)
            self.estate.answer(self.row, gpus=GPUS, runs_containers=True)

    def _start(self, key, gpus):
        assert key not in self._started, "A submission is started twice."
        assert not any(set(gpus) & set(taken) for taken in self.running.values()), "A GPU has two users."
        self._started.add(key)
        self._known.add(key)
        self.running[key] = gpus
        self._reports.append(Started(id=key))

    def _send(self, reports):
        if reports:
            store_reports([(self.row.id, report) for report in reports], now=self.estate.now)

    def _set_link(self, link):
        self.is_silent = link is None
        Instance.objects.filter(id=self.row.id).update(link_id=link and link.id)
