from contextlib import suppress
from dataclasses import replace
from uuid import uuid4

import pytest

from backends.capabilities import BalancerOrder
from backends.errors import Fatal, NotAllowed, OutOfTurn, OverQuota, Throttled, Unsure
from backends.protocol import SERVER_TAG, ResourceKind
from tests.backends.aws.support import OTHER_REGION, OTHER_ZONE, REGION, ZONE, add_vpc, make_backend
from tests.backends.aws.test_permissions import ALLOWED
from tests.backends.support import KEY

LISTING = "elasticloadbalancing:DescribeLoadBalancers"


@pytest.fixture
def order(cloud):
    return BalancerOrder(uuid4(), REGION, cloud.add_certificate(REGION, "example.com"), True, {"team": "web"})


def door(backend, **fields):
    ticket = backend.prepare_gateway(uuid4(), "door", REGION, KEY, **{"is_behind_balancer": True} | fields)
    backend.launch(ticket)
    return ticket


def provide(backend, order, ticket):
    return backend.provide_balancer(order, ticket) or backend.provide_balancer(order, ticket)


def listed(backend):
    return [it for it in backend.inventory().resources if it.kind is ResourceKind.BALANCER]


def changes(cloud):
    return [it.operation for it in cloud.received if not it.operation.startswith(("Describe", "Get"))]


def test_it_ends_tls_and_is_the_only_way_to_port_80_with_the_documented_permissions(cloud, backend, order):
    cloud.allowed = ALLOWED
    ticket = door(backend)
    assert cloud.sources(cloud.vms[0].groups, 80) == set()
    provide(backend, order, ticket)

    (balancer,) = cloud.balancers()
    groups, targets = balancer.request["SecurityGroups"], balancer.target_group
    assert [cloud.sources(cloud.vms[0].groups, port) for port in (80, 443)] == [set(groups), set()]
    assert [cloud.sources(groups, port) for port in (22, 80, 443)] == [set(), {"0.0.0.0/0"}, {"0.0.0.0/0"}]
    assert (balancer.request["Scheme"], balancer.certificate) == ("internet-facing", order.certificate)
    assert balancer.attributes == {"idle_timeout.timeout_seconds": "4000"}
    assert balancer.listeners[80].request["DefaultActions"][0]["RedirectConfig"]["Protocol"] == "HTTPS"
    assert (targets.request["Port"], targets.request["Matcher"]) == (80, {"HttpCode": "200-499"})
    for thing in (balancer, targets, *balancer.listeners.values()):
        assert thing.tags.items() >= {"team": "web", **backend.ownership_tags(order.token)}.items()

    cloud.page_size, before = 1, changes(cloud)
    renewed = replace(order, certificate=cloud.add_certificate(REGION, "example.com"))
    for _ in range(2):
        assert backend.provide_balancer(renewed, ticket) == balancer.hostname
    assert (changes(cloud), balancer.certificate) == ([*before, "ModifyListener"], renewed.certificate)


def test_the_answer_to_every_change_may_be_lost_while_reads_lag(cloud, backend, order):
    ticket, serve, lost = door(backend), cloud.answer, []
    before, cloud.read_lag = len(changes(cloud)), 1

    def lose_first_answers(request):
        count, response = len(changes(cloud)), serve(request)
        if len(changes(cloud)) == count or (call := cloud.received[-1]) in lost:
            return response
        lost.append(call)
        return None

    def insist(step):
        for _ in range(20):
            with suppress(Unsure, Throttled):
                if outcome := step():
                    return outcome
        return None

    cloud.answer = lose_first_answers
    hostname = insist(lambda: backend.provide_balancer(order, ticket))
    (balancer,) = cloud.balancers()
    assert (hostname, balancer.machine_ids) == (balancer.hostname, [cloud.vms[0].id])
    assert (cloud.target_groups(), balancer.listeners.keys()) == ([balancer.target_group], {80, 443})
    assert balancer.attributes
    assert cloud.sources(cloud.vms[0].groups, 80) == set(balancer.request["SecurityGroups"])
    assert insist(lambda: backend.delete_balancer(REGION, order.token))
    assert (cloud.balancers(), cloud.target_groups()) == ([], [])
    assert {it.operation for it in lost} == set(changes(cloud)[before:])


def test_an_internal_one_follows_its_machine_to_another_zone_but_not_to_another_vpc(cloud, order):
    zones = [ZONE, OTHER_ZONE, f"{REGION}c"]
    cloud.zones = lambda _: zones
    vpc_id, subnets = add_vpc(cloud, dict.fromkeys(zones, "nat"))
    backend, order = make_backend(cloud, vpc_ids={REGION: vpc_id}), replace(order, is_public=False)
    provide(backend, order, door(backend, is_public=False))
    (balancer,) = cloud.balancers()
    assert (balancer.request["Scheme"], list(balancer.subnets)) == ("internal", zones[:2])
    assert [it.price for it in listed(backend)] == [0.0225]

    cloud.not_offered = {(zone, "t3.small") for zone in zones[:2]}
    assert backend.provide_balancer(order, door(backend, is_public=False))
    assert (balancer.subnets, balancer.machine_ids) == (subnets, [cloud.vms[1].id])

    cloud.not_offered, moved = set(), make_backend(cloud, backend.server_id)
    with pytest.raises(Fatal, match=f"is in {vpc_id}"):
        moved.provide_balancer(order, door(moved))


def test_what_cannot_be_provided_says_why(cloud, backend, order):
    with pytest.raises(Fatal, match="not launched for a load balancer"):
        backend.provide_balancer(order, door(backend, is_behind_balancer=False))
    ticket, cloud.most_balancers = door(backend), 0
    with pytest.raises(OverQuota, match="TooManyLoadBalancers"):
        backend.provide_balancer(order, ticket)
    cloud.most_balancers = 1
    provide(backend, order, ticket)
    (balancer,) = cloud.balancers()
    balancer.state, balancer.attributes["deletion_protection.enabled"] = "failed", "true"
    with pytest.raises(Fatal, match="could not set up"):
        backend.provide_balancer(order, ticket)
    with pytest.raises(Fatal, match="Deletion protection"):
        backend.delete_balancer(REGION, order.token)

    del balancer.tags[SERVER_TAG], balancer.attributes["deletion_protection.enabled"]
    with pytest.raises(Fatal, match="lost this server's tag"):
        backend.provide_balancer(order, ticket)
    assert backend.delete_balancer(REGION, order.token)
    assert (listed(backend), cloud.balancers(), len(cloud.target_groups())) == ([], [balancer], 1)


def test_creations_keep_to_their_small_bucket(cloud, backend, order):
    ticket, cloud.most_balancers = door(backend), 0

    def hammer():
        for _ in range(30):
            with suppress(OverQuota):
                backend.provide_balancer(order, ticket)

    with pytest.raises(OutOfTurn):
        hammer()
    assert changes(cloud).count("CreateLoadBalancer") >= 10


def test_an_orphan_is_listed_until_its_last_part_has_gone(cloud, backend, order):
    stranger = make_backend(cloud)
    provide(stranger, order, door(stranger))
    provide(backend, order, door(backend))
    cloud.page_size, cloud.is_slow = 1, True
    (found,) = listed(backend)
    assert found.price == pytest.approx(0.0325)
    backend.remove(found)
    assert listed(backend) == [replace(found, price=0.0)]
    cloud.catch_up()
    backend.remove(found)
    assert (listed(backend), len(cloud.balancers()), len(cloud.target_groups())) == ([], 1, 1)


def test_only_an_account_that_has_had_a_balancer_must_allow_listing_them(cloud, backend, order):
    ticket, cloud.denied = door(backend), {LISTING}
    with pytest.raises(NotAllowed, match=LISTING):
        backend.provide_balancer(order, ticket)
    assert backend.inventory().unseen == {}
    assert backend.delete_balancer(REGION, order.token)
    assert all(finding.is_ok for finding in backend.diagnose())

    cloud.denied = set()
    backend.provide_balancer(order, ticket)
    cloud.denied = {LISTING}
    with pytest.raises(NotAllowed):
        backend.delete_balancer(REGION, order.token)
    inventory = backend.inventory()
    assert LISTING in inventory.unseen[REGION]
    assert [it.kind for it in inventory.resources] == [ResourceKind.MACHINE]


def test_a_certificate_that_will_not_do_says_why(cloud, backend, order):
    cases = {
        "not the ARN": "my-certificate",
        "not in the gateway's region": cloud.add_certificate(OTHER_REGION, "example.com"),
        "has no certificate": f"{order.certificate}0",
        "is PENDING_VALIDATION": cloud.add_certificate(REGION, "example.com", "PENDING_VALIDATION"),
        r"covers \*\.com, and not \*\.example\.com": cloud.add_certificate(REGION, "com"),
    }
    for words, arn in cases.items():
        with pytest.raises(Fatal, match=words):
            backend.check_certificate(REGION, arn, "example.com")
    for domain in ("Example.COM.", None):
        backend.check_certificate(REGION, order.certificate, domain)
