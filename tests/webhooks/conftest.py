from datetime import timedelta
from ipaddress import ip_network

import pytest
from django.utils import timezone

from dstackd.webhooks.collecting import collect_events
from dstackd.webhooks.sending import due_webhook_ids, send_due
from tests.support.receivers import Receiver


class Hooks:
    """Webhooks to one receiver, with the test for their sweep and its clock."""

    def __init__(self, api, receiver):
        self.api, self.receiver = api, receiver
        self._skipped = timedelta()

    @property
    def now(self):
        return timezone.now() + self._skipped

    def add(self, name="hook", *, route="webhooks/create", **fields):
        return self.api.post(route, {"name": name, "url": f"{self.receiver.url}/{name}", **fields})

    def sweep(self, **later):
        self._skipped += timedelta(**later)
        collect_events(self.now)
        while due := due_webhook_ids(self.now):
            send_due(due[0], now=self.now)

    def received(self, name="hook"):
        return [posted.json for posted in self.receiver.posted if posted.path == f"/{name}"]

    def messages(self, name="hook"):
        return [payload["data"]["message"] for payload in self.received(name)]

    def deliveries(self, name="hook", **filters):
        return self.api.post("webhooks/list_deliveries", {"name": name, "ascending": True, **filters})


@pytest.fixture
def receiver(settings, monkeypatch):
    monkeypatch.setattr("dstackd.webhooks.admission.LOOK_UP_LIMIT", timedelta(minutes=1))
    settings.WEBHOOK_NETWORKS = (ip_network("127.0.0.1/32"),)
    with Receiver() as server:
        yield server


@pytest.fixture
def hooks(api, receiver, held_clock):
    return Hooks(api, receiver)
