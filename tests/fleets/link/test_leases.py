from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from uuid import uuid4

import pytest
from django.db import connections
from django.db.models import F

from fleets.link.heartbeat import STUCK_SECONDS, vouch_if_late
from fleets.link.leases import Leases
from fleets.link.link import Link as RunningLink
from fleets.local import join_local_fleet
from fleets.models import Link

MACHINE = uuid4()
LEASE_TTL = timedelta(minutes=10)  # Longer than any stall of the test.


@pytest.fixture(autouse=True)
def lasting_leases(monkeypatch):
    monkeypatch.setattr("fleets.models.machines.LEASE_TTL", LEASE_TTL)


@pytest.fixture
def instance(project):
    return join_local_fleet(project, MACHINE, blocks=1)


def test_a_lease_passes_on_with_a_higher_epoch_once_its_link_is_silent(instance):
    first, second = Leases(uuid4(), MACHINE), Leases(uuid4(), MACHINE)
    assert (first.renew(), second.renew(), first.renew()) == (
        {instance.id: (1, False)},
        {},
        {instance.id: (1, False)},
    )

    Link.objects.update(seen_at=F("seen_at") - LEASE_TTL)

    assert (second.renew(), first.renew()) == ({instance.id: (2, False)}, {})
    assert not first.raise_epochs({instance.id: (1, 9)})


@pytest.mark.parametrize(("late_by", "keeps_it"), [(10, True), (STUCK_SECONDS + 1, False)])
def test_a_link_that_is_late_keeps_its_leases_unless_it_is_stuck(instance, late_by, keeps_it):
    first = Leases(uuid4(), MACHINE)
    first.renew()
    Link.objects.update(seen_at=F("seen_at") - LEASE_TTL)

    vouch_if_late(first, now=first.renewed_at + late_by)

    assert (Leases(uuid4(), MACHINE).renew() == {}) is keeps_it


def test_a_link_that_stops_hands_its_leases_over_at_once(instance):
    first = Leases(uuid4(), MACHINE)
    first.renew()
    first.give_up()
    assert Leases(uuid4(), MACHINE).renew() == {instance.id: (2, False)}


def test_a_local_instance_is_leased_only_on_its_own_machine(instance):
    assert Leases(uuid4(), uuid4()).renew() == Leases(uuid4(), None).renew() == {}


def test_links_share_the_hosts_evenly_also_when_one_comes_late(estate):
    hosts = {estate.add_host().id for _ in range(9)}
    first, second = Leases(uuid4(), None), Leases(uuid4(), None)
    assert (len(first.renew()), len(second.renew())) == (9, 0)

    shares = [first.renew(), second.renew()]

    assert (list(map(len, shares)), shares[0].keys() | shares[1].keys()) == ([5, 4], hosts)
    assert [first.renew(), second.renew()] == shares


def test_a_link_knows_when_the_leases_of_a_silent_one_lapse(instance, monkeypatch):
    monkeypatch.setattr("fleets.link.leases.LEASE_TTL", LEASE_TTL)
    Leases(uuid4(), MACHINE).renew()
    Link.objects.update(seen_at=F("seen_at") - LEASE_TTL / 2)
    second = Leases(uuid4(), MACHINE)

    second.renew()

    assert 0 < second.next_lapse_at - second.renewed_at <= LEASE_TTL.total_seconds() / 2


def test_a_link_that_is_slow_to_read_intent_can_still_show_life(transactional_db, monkeypatch):
    link, answers = RunningLink(None), []
    link._tick()

    def show_life():
        with closing(connections["default"]) as own, own.cursor() as cursor:
            cursor.execute("SET lock_timeout = '1s'")
            return link._leases.show_life()

    def load_intent(_):
        with ThreadPoolExecutor(1) as heartbeat:
            answers.append(heartbeat.submit(show_life).result())
        return {}

    monkeypatch.setattr("fleets.link.link.load_intent", load_intent)
    link._tick()
    assert answers == [True]
