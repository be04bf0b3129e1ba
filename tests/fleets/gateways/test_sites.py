from dataclasses import replace
from datetime import timedelta
from uuid import uuid4

import pytest
from django.utils import timezone

from dstackd.core.changes import atomic_changes
from dstackd.core.encryption import encrypt
from dstackd.core.errors import Refused
from dstackd.core.models import Token, User
from dstackd.core.specs.references import EntityReference
from fleets.capacity import load_taken_ports
from fleets.gateways.sites import (
    ReplicaState,
    SiteOrder,
    SiteState,
    check_site,
    explain_site,
    load_registrations,
    load_site,
    publish_site,
    set_replicas,
    withdraw_site,
)
from fleets.gateways.upstreams import due_upstream_ids, reconcile_upstream
from fleets.models import Allocation, Instance
from fleets.models.gateways import Upstream
from fleets.traffic import count_requests

ORDER = SiteOrder("web", None, None, True, [], None)
LIMIT = {"prefix": "/", "key": {"type": "ip_address"}, "rps": 1, "burst": 0}


def named(name):
    return EntityReference.model_validate(name)


def publish(project, owner_id=None, **fields):
    with atomic_changes() as changes:
        return publish_site(changes, project, owner_id or uuid4(), replace(ORDER, **fields))


class Replica:
    """Of a service of its own, on a host that has taken the gateway's key."""

    def __init__(self, house, project):
        self.owner_id, self.id = uuid4(), uuid4()
        publish(project, self.owner_id)
        instance = house.sky.add_host()
        place = {"instance": instance, "blocks": [0], "port": 80, "is_on_host_network": True}
        Allocation.objects.create(id=self.id, owner_id=self.owner_id, **place)
        self.want(self.id)
        Upstream.objects.update(hops=[{}], encrypted_key=encrypt("key"))

    def want(self, *ids):
        with atomic_changes() as changes:
            set_replicas(changes, self.owner_id, ids)

    @property
    def registration(self):
        return load_registrations(self.owner_id).get(self.id)

    @property
    def state(self):
        return self.registration and self.registration.state


@pytest.fixture
def replica(house, project):
    house.start()
    return Replica(house, project)


def test_a_service_gets_the_gateway_and_the_scheme_that_it_asks_for(house, project):
    assert publish(project) is None
    with pytest.raises(Refused, match="no default gateway"):
        publish(project, gateway=True)
    house.apply(domain="*.${{ run.project_name }}.Gw.Test.")
    with pytest.raises(Refused, match="is submitted, not running"):
        publish(project)
    house.apply("bare", domain=None)
    house.start("plain", certificate=None)

    assert publish(project, gateway=False, name="gateway") is None
    assert publish(project) == "https://web.main.gw.test"
    assert publish(project, name="b", gateway=True, https=False) == "http://b.main.gw.test"
    assert publish(project, gateway=named("main/plain")) == "http://web.gw.test"
    assert check_site(project, replace(ORDER, name=None))
    for fields, words in [
        ({"gateway": named("none")}, "does not exist"),
        ({"gateway": named("other/plain")}, "does not exist"),
        ({"gateway": named("bare")}, "no `domain`"),
        ({"gateway": named("plain"), "https": True}, "no `certificate`"),
        ({"name": "gateway"}, "model endpoint"),
        ({"name": "web-"}, "cannot end"),
        ({"model": {"format": "tgi", "name": "m"}}, "`tgi`"),
        ({"rate_limits": [LIMIT] * 33}, "at most 32"),
        ({"rate_limits": [LIMIT | {"prefix": "/" + "é" * 500}]}, "at most 1000 bytes"),
    ]:
        with pytest.raises(Refused, match=words):
            check_site(project, replace(ORDER, **fields))


def test_a_replica_serves_and_leaves_only_on_its_gateways_word(house, replica):
    house.site["is_ready"] = False
    house.work(1)
    assert replica.state is ReplicaState.JOINING
    house.site["is_ready"] = True
    house.work(1)
    assert replica.state is ReplicaState.SERVING

    replica.want()
    house.is_away = True
    house.work(1)
    assert replica.state is ReplicaState.LEAVING
    house.is_away, house.draining = False, {replica.id.hex}
    house.work(1)
    assert (replica.state, house.plan["sites"][0]["replicas"]) == (ReplicaState.LEAVING, [])
    house.draining = set()
    house.work(1)
    assert replica.state is None

    assert due_upstream_ids(house.sky.now) == [replica.id]
    reconcile_upstream(replica.id, now=house.sky.now)
    assert not Upstream.objects.exists()


@pytest.mark.parametrize("end", [{"desired": "stop"}, {"ending": "exited"}])
def test_a_replica_that_ends_loses_its_key_without_its_gateways_word(house, replica, end):
    replica.want()
    assert due_upstream_ids(house.sky.now) == []
    Allocation.objects.update(**end)
    reconcile_upstream(*due_upstream_ids(house.sky.now), now=house.sky.now)
    assert not Upstream.objects.exists()


def test_a_port_stays_taken_for_as_long_as_a_gateway_may_reach_it(house, replica, project):
    Allocation.objects.update(released_at=house.sky.now)
    assert list(load_taken_ports(project.id).values()) == [{80}]
    Upstream.objects.all().delete()
    assert load_taken_ports(project.id) == {}


def test_a_site_is_explained_to_its_gateway_and_counted_while_that_answers(house, replica):
    with atomic_changes() as changes:
        explain_site(changes, replica.owner_id, can_wake=False, why="It halted.")
    house.work(1)
    (site,) = house.plan["sites"]
    assert (site["can_wake"], site["why_unready"]) == (False, "It halted.")
    assert load_site(replica.owner_id, now=house.sky.now) == load_site(uuid4()) == SiteState(None, True)
    house.is_away = True
    house.work(1, every=20)
    assert load_site(replica.owner_id, now=house.sky.now) == SiteState(None, False)


def test_only_a_long_failure_of_its_own_fails_a_replica(house, replica):
    unreachable, reachable = {"is_serving": False, "problem": "No route."}, house.replica
    for house.replica in (unreachable, reachable, unreachable):
        house.work(2, every=50)
    house.work(1, every=3600)  # The server was down.
    house.is_away = True
    house.work(3, every=50)
    house.is_away, house.replica = False, {"is_serving": False, "problem": ""}  # It is loading its model.
    house.work(3, every=50)
    house.site |= {"is_ready": False, "problem": "No certificate for the new address."}
    house.work(3, every=50)
    assert replica.state is ReplicaState.JOINING

    house.replica = unreachable
    house.work(3, every=50)
    assert (replica.state, replica.registration.message) == (ReplicaState.FAILED, "No route.")


def test_a_cloud_replica_that_is_cut_off_gets_the_way_and_the_key_of_the_moment(house, replica, monkeypatch):
    def fail_for(seconds):
        house.work(1, every=seconds)
        reconcile_upstream(*due_upstream_ids(house.sky.now), now=house.sky.now)

    way = {"hops": [{"hostname": "new"}], "key": "the new jump host's"}
    monkeypatch.setattr("fleets.gateways.grants.imposed_key", lambda _: way["key"])
    monkeypatch.setattr("fleets.gateways.grants.grant", lambda *_: way["hops"])
    Instance.objects.filter(fleet__name="rack").update(requisition={}, encrypted_route="sealed")
    house.work(1)
    assert due_upstream_ids(house.sky.now) == []

    house.replica = {"is_serving": False, "problem": "No route."}
    for _ in range(3):
        fail_for(50)
    (planned,) = house.plan["sites"][0]["replicas"]
    assert (replica.state, planned | way) == (ReplicaState.JOINING, planned)
    house.work(1, every=50)
    assert (replica.state, replica.registration.message) == (ReplicaState.FAILED, "No route.")


def test_a_site_that_never_gets_its_certificate_fails_its_replicas(house, replica):
    house.site |= {"is_ready": False, "problem": "No certificate."}
    house.work(3, every=50)
    assert (replica.state, replica.registration.message) == (ReplicaState.FAILED, "No certificate.")
    assert house.get()["status_message"] == "No certificate."


def test_a_deleted_gateway_fails_its_replicas_and_forgets_them(house, replica):
    house.delete()
    house.work(3, every=30)
    assert (replica.state, replica.registration.message) == (
        ReplicaState.FAILED,
        "Gateway 'gate' was deleted.",
    )
    assert load_site(replica.owner_id).failure == "Gateway 'gate' was deleted."
    with atomic_changes() as changes:
        withdraw_site(changes, replica.owner_id)
    reconcile_upstream(*due_upstream_ids(house.sky.now), now=house.sky.now)
    assert not Upstream.objects.exists()


def test_requests_are_counted_once_and_a_name_is_free_at_once(house, replica, project):
    since = house.sky.now
    house.requests = 7
    house.work(2)
    assert count_requests(replica.owner_id, since=since) == 7

    with atomic_changes() as changes:
        withdraw_site(changes, replica.owner_id)
    publish(project, successor := uuid4())
    house.work(1)
    assert [(site["id"], site["replicas"]) for site in house.plan["sites"]] == [(successor.hex, [])]


def test_the_gateway_knows_the_digests_of_active_members_and_global_admins(house, api, api_as):
    member, stranger, _ = api_as("member", "user"), api_as("stranger"), api_as("barred", "admin")
    User.objects.filter(name="barred").update(is_active=False)
    api_as("viewer", "viewer"), api_as("late", "user")
    Token.objects.filter(user__name="late").update(expires_at=timezone.now())
    Token.objects.filter(user__name="member").update(expires_at=(at := timezone.now() + timedelta(days=1)))
    house.start()

    assert set(house.plan["token_digests"]) == {Token.digest_of(api.token), Token.digest_of(member.token)}
    assert house.plan["token_expiries"] == {Token.digest_of(member.token): at.timestamp()}
    assert Token.digest_of(stranger.token)[:12] in house.plan["token_hints"]
