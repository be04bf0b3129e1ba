import zlib
from uuid import uuid4

import pytest

from fleets.agent.protocol import ProtocolError
from fleets.link.intent import as_assignments, load_intent
from fleets.link.observations import store_reports
from fleets.link.reports import Ended, Started, read_report


@pytest.fixture
def run(api, estate):
    estate.add_host()
    run = api.submit()
    estate.settle()
    return run


def test_repeated_and_overlapping_output_is_stored_once(api, estate, run):
    for offset, data in [(0, b"abc"), (0, b"abc"), (1, b"bcde"), (5, b"f")]:
        assert estate.print(run, data, offset=offset) == set()
    assert api.logs(run) == b"abcdef"


def test_output_that_skips_bytes_is_asked_for_again(api, estate, run):
    assert estate.print(run, b"late", offset=10) == {estate.allocation(run).instance_id}
    assert api.logs(run) == b""


def test_nothing_changes_after_an_ending(api, estate, run):
    for ending in ("unreachable", "exited"):
        estate.report(run, 0, Ended, ending=ending, started=False, exit_status=0, message="")
    estate.print(run, b"late")
    assert (estate.allocation(run).ending, api.logs(run)) == ("unreachable", b"")


def test_a_host_cannot_report_on_another_hosts_job(estate, run):
    store_reports([(estate.add_host().id, Started(id=estate.allocation(run).id))], now=estate.now)
    assert estate.allocation(run).started_at is None


def test_a_workload_is_sent_until_it_has_started_and_named_until_its_ending_is_stored(estate, run):
    instance_id = estate.allocation(run).instance_id

    def workloads():
        return [
            bool(each["workload"])
            for each in as_assignments(load_intent([instance_id])[instance_id]).values()
        ]

    assert workloads() == [True]
    estate.report(run, 0, Started)
    assert workloads() == [False]
    estate.report(run, 0, Ended, ending="exited", started=True, exit_status=0, message="")
    assert workloads() == []


OUTPUT = {"type": "output", "id": str(uuid4()), "offset": 0, "size": 3}
JUNK = {
    "an unknown type": ({"type": ["x"]}, b""),
    "an id that is none": ({"type": "started", "id": "../x"}, b""),
    "output that is not compressed": (OUTPUT, b"abc"),
    "output larger than it says": (OUTPUT, zlib.compress(bytes(10**7))),
    "an exit status that fits no column": (
        {
            "type": "ended",
            "id": OUTPUT["id"],
            "ending": "exited",
            "started": True,
            "exit_status": 2**40,
            "message": "",
        },
        b"",
    ),
}


@pytest.mark.parametrize(("message", "payload"), JUNK.values(), ids=JUNK)
def test_junk_from_a_host_never_reaches_the_database(message, payload):
    with pytest.raises(ProtocolError):
        read_report(message, payload)
