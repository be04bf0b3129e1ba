"""The pure parts. No address here is ever dialled."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address, ip_network

from dstackd.webhooks.addresses import is_permitted, permitted_among
from dstackd.webhooks.retries import Outcome, decide_rest, decide_retry, read_retry_after
from dstackd.webhooks.signatures import signed_headers

SHUT = """
    0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.1 168.63.129.16 169.254.169.254
    172.16.0.1 172.31.255.255 192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::ffff:8.8.8.8 ::ffff:0:a00:1 64:ff9b::a00:1
    64:ff9b:1::1 2001::1 2001:db8::1 2002:7f00:1:: fc00::1 fd00:ec2::254 fe80::1 fe80::1%eth0 fec0::1 ff0e::1
"""
OPEN = "1.1.1.1 172.15.255.255 172.32.0.1 100.128.0.1 2606:4700::1111 2001:4860:4860::8888"


def permitted(addresses, *networks):
    allowed = [ip_network(network) for network in networks]
    return [it for it in addresses.split() if is_permitted(ip_address(it), allowed)]


def test_only_public_addresses_are_permitted():
    assert permitted(f"{SHUT} {OPEN}") == OPEN.split()


def test_an_allowed_network_opens_only_itself():
    assert permitted(SHUT, "10.0.0.0/24", "fc00::/16") == ["10.0.0.1", "fc00::1"]


def test_a_public_address_opens_no_private_one_of_the_same_name():
    private, public = ip_address("10.0.0.1"), ip_address("1.1.1.1")
    assert permitted_among([private, public], []) == [public]


def test_the_signature_is_that_of_the_standards_own_example():
    sent_at, secret = datetime.fromtimestamp(1614265330, UTC), "whsec_" + "MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"
    assert signed_headers("msg_p5jXN8AQM9LWM0D4loKWxJek", sent_at, b'{"test": 2432232314}', [secret]) == {
        "webhook-id": "msg_p5jXN8AQM9LWM0D4loKWxJek",
        "webhook-timestamp": "1614265330",
        "webhook-signature": "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=",
    }


def test_pauses_grow_and_end_after_three_days():
    *pauses, last = [decide_retry(Outcome(500, "no"), attempts, jitter=0) for attempts in range(1, 11)]
    assert pauses == sorted(set(pauses))
    assert (sum(pauses, timedelta()).days, last) == (3, None)


def test_a_receiver_rests_only_after_an_outage_and_never_for_long():
    rests = [decide_rest(Outcome(None, "no"), failures).total_seconds() for failures in (1, 2, 3, 10**6)]
    assert rests == [5, 10, 20, 300]
    assert decide_rest(Outcome(400, "no"), 0) == timedelta()


def test_retry_after_is_heeded_within_bounds():
    now = datetime(2030, 1, 1, tzinfo=UTC)
    cases = {"": 0, "soon": 0, "-5": 0, "²": 0, " 30": 30, "9" * 50: 3600, "9" * 5000: 0}
    cases |= {"Tue, 01 Jan 2030 00:02:00 GMT": 120, "Tue, 01 Jan 2019 00:02:00 -0000": 0}
    assert {header: read_retry_after(header, now).total_seconds() for header in cases} == cases
