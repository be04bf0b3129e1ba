import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from botocore import exceptions

from backends.aws.failures import translate
from backends.errors import Fatal, NoCapacity, NotAllowed, OverQuota, Throttled, Unsure
from tests.backends.aws.support import OTHER_REGION, ROWS, calls, launch, make_backend, order


def answer(code, status, message="Words."):
    response = {"Error": {"Code": code, "Message": message}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return exceptions.ClientError(response, "RunInstances")


ERRORS = [
    (answer("InsufficientInstanceCapacity", 500), NoCapacity),
    (answer("Server.InsufficientInstanceCapacity", 500), NoCapacity),
    (answer("UnfulfillableCapacity", 400), NoCapacity),
    (answer("InsufficientFreeAddressesInSubnet", 400), NoCapacity),
    (answer("MaxSpotInstanceCountExceeded", 400), OverQuota),
    (answer("AddressLimitExceeded", 400), OverQuota),
    (answer("RequestLimitExceeded", 503), Throttled),
    (answer("TooManyRequestsException", 400), Throttled),
    (answer("PendingVerification", 400), NotAllowed),
    (answer("AuthFailure.ServiceLinkedRoleCreationNotPermitted", 400), NotAllowed),
    (answer("SomethingNew", 403), NotAllowed),
    (answer("SomethingNew", 400), Fatal),
    (answer("", 502), Unsure),
    (answer("", 408), Unsure),
    (exceptions.ConnectTimeoutError(endpoint_url=""), Fatal),
    (exceptions.ReadTimeoutError(endpoint_url=""), Unsure),
    (exceptions.SSLError(endpoint_url="", error=OSError("The stream broke.")), Unsure),
]


def test_each_error_has_its_type():
    assert [(error, kind) for error, kind in ERRORS if not isinstance(translate(error, "a call"), kind)] == []


def test_a_message_holds_no_part_of_the_signed_request():
    for error in (
        answer("SignatureDoesNotMatch", 403, "It does not match.\n\nx-amz-security-token:hunter2"),
        exceptions.HTTPClientError(error="Invalid header value hunter2"),
    ):
        assert "hunter2" not in str(translate(error, "a call"))


def test_a_call_that_was_never_sent_is_fatal(cloud, backend, monkeypatch):
    ticket = backend.prepare(order())
    with pytest.raises(Fatal, match="not the name of an AWS region"):
        backend.launch(replace(ticket, region="localhost/x"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_EC2", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(Fatal, match="cannot be reached for ec2:RunInstances in us-east-1"):
            make_backend(cloud).launch(ticket)


def test_the_servers_own_settings_do_not_make_the_sdk_retry(cloud, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "5")
    cloud.fail("launch", "server_error")
    with pytest.raises(Unsure):
        launch(make_backend(cloud))
    assert cloud.count("launch") == 1


def test_every_list_is_read_to_its_last_page(cloud, backend):
    whole = make_backend(cloud).survey(ROWS).listings
    cloud.page_size, cloud.starts_with_empty_page = 1, True
    assert backend.survey(ROWS).listings == whole
    tickets = [launch(backend) for _ in range(2)]
    assert {it.token for it in backend.inventory().resources} == {it.token for it in tickets}
    assert backend.find(tickets[1]).id == cloud.vms[1].id


def test_workers_together_keep_to_the_bucket_for_launches(cloud, backend):
    tickets = [backend.prepare(order()) for _ in range(30)]
    workers = [backend, make_backend(cloud, backend.server_id)]
    workers[1].find(tickets[0])
    cloud.fail("launch", "fatal", times=len(tickets))  # Quicker than making machines.

    def send(number):
        with pytest.raises((Fatal, Throttled)) as outcome:
            workers[number % 2].launch(tickets[number])
        return outcome.value

    began = time.monotonic()  # Not the first call, which may arrive long after its turn.
    with ThreadPoolExecutor(len(tickets)) as pool:
        waiting = [it for it in pool.map(send, range(len(tickets))) if isinstance(it, Throttled)]
    times = [at for action, at in cloud.calls if action == "launch"]
    assert 5 <= len(times) == len(tickets) - len(waiting) <= 5 + 2 * (times[-1] - began + 1)
    # Each keeps a turn of its own, and other actions and regions do not wait for them.
    assert len({round(it.retry_after.total_seconds()) for it in waiting}) >= len(waiting) / 4
    cloud.mend()
    launch(backend, zone=f"{OTHER_REGION}a")
    assert backend.find(tickets[0]) is None


def test_launches_side_by_side_share_one_look_up_of_each_thing(cloud, backend):
    with ThreadPoolExecutor(20) as pool:
        tickets = list(pool.map(backend.prepare, [order(cloud.BIG, is_clustered=True) for _ in range(100)]))
    assert len({ticket.request["run"]["ClientToken"] for ticket in tickets}) == 100
    for operation in ("GetCallerIdentity", "DescribeImages", "DescribeSubnets", "DescribeInstanceTypes"):
        assert len(calls(cloud, operation)) == 1
    before = len(cloud.calls)
    backend.prepare(order(cloud.BIG, is_clustered=True))
    assert len(cloud.calls) == before
