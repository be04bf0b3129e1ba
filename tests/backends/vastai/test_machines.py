import json
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from uuid import uuid4

import pytest

from backends.errors import (
    BackendError,
    Fatal,
    NoBalance,
    NoCapacity,
    NotAllowed,
    OutOfTurn,
    Throttled,
    Unsure,
)
from backends.pacing import RateLimit
from backends.protocol import Container, Loss, MachineState, Order, RegistryLogin
from backends.vastai.api import LIMITS, Endpoint
from tests.backends.support import IMAGE, KEY, LOGIN, listing_of, prepare
from tests.standins.clouds.base import Response
from tests.standins.clouds.vastai.cloud import STOPPED

STARTING, RUNNING, LOST = MachineState.STARTING, MachineState.RUNNING, MachineState.STOPPED
DAEMON = "Error response from daemon: "
OCI = f"{DAEMON}failed to create task for container: OCI runtime create failed: "


def loading(words):
    return {"actual_status": "loading", "status_msg": words}


# What differs from the row of a running instance, and the state, the loss and some words of the message.
ROWS = {
    "new": ({"actual_status": None, "status_msg": None}, STARTING, None, ""),
    "pulling": (loading("Pulling from library/python"), STARTING, None, "Pulling"),
    "no port yet": ({"ports": None}, STARTING, None, ""),
    "private": (loading(f"{DAEMON}pull access denied for team/x"), LOST, Loss.BAD_IMAGE, "team/x"),
    "wrong login": (loading(f"{DAEMON}unauthorized: bad password"), LOST, Loss.BAD_IMAGE, "bad password"),
    "no shell": (
        loading(f'{OCI}exec: "/bin/sh": stat /bin/sh: no such file'),
        LOST,
        Loss.BAD_IMAGE,
        "/bin/sh",
    ),
    "bad driver": (loading(f"{OCI}nvidia-container-cli: nvml error"), LOST, Loss.NO_CAPACITY, "nvml"),
    "an image's name": ({"status_msg": "success, running team/unauthorized"}, RUNNING, None, ""),
    "stopped, by that name": (
        STOPPED | {"actual_status": "exited", "status_msg": "success, running team/unauthorized"},
        *(LOST, None, "credit"),
    ),
    "never scheduled": (STOPPED | {"actual_status": "created"}, LOST, Loss.NO_CAPACITY, "taken"),
    "outbid": (STOPPED | {"actual_status": "exited", "is_bid": True}, LOST, Loss.INTERRUPTED, "outbid"),
    "exited": ({"actual_status": "exited"}, LOST, None, "Its last line: Killed"),
    "offline before it ran": ({"actual_status": "offline", "status_msg": ""}, LOST, Loss.NO_CAPACITY, "host"),
    "offline under a job": ({"actual_status": "offline"}, RUNNING, None, ""),
}


def spoil(cloud, monkeypatch, action, status, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    monkeypatch.setattr(cloud, "refuse", lambda *_: Response(status, data))
    cloud.fail(action, "fatal")


def test_an_instances_row_tells_its_state_and_whose_fault_it_is(cloud, backend):
    ticket = prepare(backend, cloud)
    machine_id = backend.launch(ticket).id
    cloud.logs[machine_id] = "Server listening\nKilled\n"
    for name, (fields, state, loss, words) in ROWS.items():
        cloud.rows[machine_id] = fields
        machine = backend.find(ticket)
        assert (machine.state, machine.loss, words in machine.message) == (state, loss, True), name


def test_a_script_that_gives_up_is_noticed_though_vast_keeps_restarting_it(cloud, backend):
    ticket = prepare(backend, cloud)
    machine_id = backend.launch(ticket).id
    cloud.logs[machine_id] = "dstackd: The image has no Python.\n" * 30
    cloud.fail("other", "throttled")
    assert backend.find(ticket).state is RUNNING
    machine = backend.find(ticket)
    assert (machine.loss, machine.message) == (Loss.BAD_IMAGE, "The image has no Python.")

    cloud.exit(cloud.vms[0], 86, cloud.logs[machine_id])
    cloud.fail("other", "throttled")
    with pytest.raises(Throttled):
        backend.find(ticket)


def test_an_offer_that_was_taken_or_has_become_dearer_is_no_capacity(cloud, backend):
    ask, listing = cloud.market.asks[int(cloud.SMALL)], listing_of(backend, cloud, cloud.SMALL)
    offer = replace(listing.offer, hardware=replace(listing.offer.hardware, disk_mib=8192))
    order = Order(uuid4(), "job", offer, KEY, details=listing.details, container=Container(IMAGE))
    ask["dph_base"] = 0.09
    with pytest.raises(NoCapacity, match=r"from \$0.08 to \$0.09"):
        backend.prepare(order)

    cloud.market.rows_left, ask["rentable"] = 0, False
    with pytest.raises(NoCapacity, match="no_such_ask"):
        backend.launch(backend.prepare(order))
    assert cloud.vms == []


def test_a_bid_that_loses_is_refused_or_else_leaves_an_instance_to_terminate(cloud, backend):
    ticket = prepare(backend, cloud, spot=True)
    cloud.market.asks[int(cloud.SMALL)]["min_bid"] += 0.01
    with pytest.raises(NoCapacity):
        backend.launch(ticket)

    cloud.honours_cancel_unavail = False
    for machine in (backend.launch(ticket), backend.find(ticket)):
        assert (machine.id, machine.state, machine.loss) == (cloud.vms[0].id, LOST, Loss.NO_CAPACITY)
    (listed,) = backend.inventory().resources
    assert (listed.is_stopped, listed.price) == (True, pytest.approx(0.075))
    assert (backend.terminate(ticket).state, cloud.machines()) == (MachineState.GONE, [])


def test_an_odd_answer_is_never_taken_for_a_no_or_for_a_machines_end(cloud, backend, monkeypatch):
    ticket = prepare(backend, cloud)
    backend.launch(ticket)
    cases = [
        ("launch", 200, {"success": False}, Unsure),
        ("launch", 200, {"success": False, "msg": "GPU conflict: already rented"}, NoCapacity),
        ("launch", 400, {"error": "insufficient_credit"}, NoBalance),
        ("find", 200, b"<html>Maintenance</html>", Unsure),
        ("find", 200, {"success": True, "instances": None}, Unsure),
        ("find", 400, {"error": "rate_limit_exceeded"}, Throttled),
        ("terminate", 404, {"success": False, "error": "auth_error", "msg": "Invalid user key"}, NotAllowed),
        ("terminate", 200, {"success": False, "msg": "Try later"}, Fatal),
        ("terminate", 308, b"", Fatal),
    ]
    for action, status, body, error in cases:
        spoil(cloud, monkeypatch, action, status, body)
        with pytest.raises(error):
            getattr(backend, action)(ticket)

    spoil(
        cloud, monkeypatch, "find", 200, {"instances": [{"id": cloud.add_machine({}).id, "label": "other"}]}
    )
    assert (backend.terminate(ticket), len(cloud.machines())) == (None, 2)


def test_a_login_goes_to_the_images_own_registry(cloud, backend):
    for image in ("python", "team/app:1", "localhost/app", "registry.example.com:5000/a/b@sha256:00"):
        backend.launch(prepare(backend, cloud, container=Container(image, LOGIN)))
        assert cloud.vms[-1].login == (LOGIN.username, LOGIN.password)


def test_what_would_break_out_of_the_login_is_refused_without_being_shown(cloud, backend):
    for value in ("two words", "a\nb", "a'b", 'a"b', "a$(b)", "a;b", "a`b", "a\\b", "--password-stdin", ""):
        for field in ("username", "password"):
            with pytest.raises(Fatal, match=f"`{field}` of `registry_auth`") as refused:
                prepare(backend, cloud, container=Container(IMAGE, replace(LOGIN, **{field: value})))
            assert not value or value not in str(refused.value)
    with pytest.raises(Fatal, match="`image`"):
        prepare(backend, cloud, container=Container("a.b --flag/app", RegistryLogin("me", "pw")))


def test_words_that_quote_a_request_lose_its_secrets(cloud, backend, monkeypatch):
    ticket = prepare(backend, cloud, container=Container(IMAGE, LOGIN))
    echo = f"{'.' * 220} {cloud.key} {LOGIN.password} {LOGIN.password}"
    for status, body in [(400, {"msg": echo}), (400, echo.encode()), (500, echo.encode())]:
        spoil(cloud, monkeypatch, "launch", status, body)
        with pytest.raises(BackendError) as refused:
            backend.launch(ticket)
        assert cloud.key[:8] not in str(refused.value)
        assert LOGIN.password[:4] not in str(refused.value)

    cloud.rows[backend.launch(ticket).id] = loading(f"docker login failed: -u robot -p {LOGIN.password} x")
    machine = backend.find(replace(ticket, secrets={}))
    assert (machine.loss, LOGIN.password in machine.message) == (Loss.BAD_IMAGE, False)


def test_the_inventory_has_every_page_or_fails(cloud, backend):
    ours = [cloud.add_machine(backend.ownership_tags(uuid4())).id for _ in range(60)]
    cloud.add_machine({}).name = None
    assert [it.id for it in backend.inventory().resources] == ours
    assert cloud.count("list") == 3

    cloud.hook("after", "list", lambda: cloud.fail("list", "throttled"))
    with pytest.raises(Throttled):
        backend.inventory()


def test_each_endpoint_keeps_its_own_interval(cloud, backend):
    first, second = prepare(backend, cloud), prepare(backend, cloud)
    cloud.intervals["rent"] = 1000
    LIMITS[Endpoint.RENT] = RateLimit(burst=1, per_second=1 / 1000)  # The stand-in restores it.
    backend.launch(first)
    with pytest.raises(OutOfTurn):
        backend.launch(second)
    assert (cloud.count("launch"), backend.find(first).state) == (1, RUNNING)


def test_the_audit_and_a_check_keep_their_places_among_instances_that_wait(cloud, backend):
    holders = []

    def wait_for_turn(key, *, holder=None):
        holders.append(holder)
        if holder is None or holders.count(holder) == 1:
            raise OutOfTurn("Others are ahead.", retry_after=timedelta(days=holder is None))

    LIMITS[Endpoint.LIST] = LIMITS[Endpoint.RENT] = SimpleNamespace(wait_for_turn=wait_for_turn)
    assert (backend.inventory().resources, backend.check()) == ([], "4711")
