"""Those who submit, update and stop the runs. They persist, as a client behind a load balancer would."""

import time
from contextlib import suppress
from http.client import HTTPException
from itertools import cycle

from tests.support.proxied import fetch
from tests.support.waiting import wait_until

ATTENDED = ("stopped", "aborted", "retried", "service")
RETRY_SECONDS = 0.5


class Users:
    def __init__(self, rig, ledgers):
        self.accepted = {}  # Each order's run id.
        self.surprises = []
        self._apis, self._urls, self._ledgers = cycle(rig.apis), cycle(rig.urls), ledgers
        self._versions = {}

    def submit(self, order):
        def submit_once(api):
            reply = api.request(
                "runs/get", {"run_name": order.name}
            )  # An earlier try may have been accepted.
            if reply.status in (400, 404):
                reply = api.request("runs/apply", {"plan": {"run_spec": order.spec()}, "force": False})
            return reply

        self.accepted[order] = self._persist(submit_once)["id"]
        if order.kind == "withdrawn":
            self._stop(order)

    def attend(self, order):
        """Take the next step with a run that does not end by itself. Say whether that was the last."""
        version = self._versions.get(order, 0)
        if order.kind == "service":
            has_come_far = self._served_version(order) == version
        else:
            has_come_far = self._ledgers.printed(order.name) > version
        if has_come_far and (version or not order.retries):
            self._stop(order)
            return True
        if has_come_far or (version and order.kind == "service" and self._is_halted(order)):
            self._versions[order] = version + 1
            self._post("runs/apply", {"plan": {"run_spec": order.spec(version + 1)}, "force": True})
        return False

    def _served_version(self, order):
        with suppress(OSError, HTTPException):
            answer = fetch(next(self._urls), f"/proxy/services/main/{order.name}/version")
            return int(answer.content) if answer.status == 200 else None

    def _is_halted(self, order):
        """As when a reboot has taken the new replica."""
        return "halted" in self._post("runs/get", {"run_name": order.name})["status_message"]

    def _stop(self, order):
        self._post("runs/stop", {"runs_names": [order.name], "abort": order.kind == "aborted"})

    def _post(self, path, body):
        return self._persist(lambda api: api.request(path, body))

    def _persist(self, call):
        """A request with no answer, or a 503, goes to the next web process."""

        def attempt():
            with suppress(OSError, HTTPException):
                reply = call(next(self._apis))
                # The name is taken if an earlier try has committed only just now.
                if reply.status not in (200, 503) and b"resource_exists" not in reply.content:
                    self.surprises.append(
                        f"A request was answered with {reply.status} {reply.content[:300]}."
                    )
                if reply.status == 200:
                    return reply
            return time.sleep(RETRY_SECONDS)

        return wait_until(attempt, timeout=120, what="a web process to answer").json
