from base64 import b64decode

import pytest

from fleets.agent.protocol import MAX_CHUNK_BYTES
from fleets.output import MAX_PAGE_BYTES
from tests.support.api import latest


@pytest.fixture
def run(api, estate):
    estate.add_host()
    run = api.submit(name="talker")
    estate.start(run)
    return run


def poll(api, run, **options):
    return api.post("logs/poll", {"run_name": "talker", "job_submission_id": latest(run)["id"], **options})


def pages(api, run, **options):
    page = poll(api, run, **options)
    texts = [b"".join(b64decode(event["message"]) for event in page["logs"])]
    return texts + (
        pages(api, run, **options | {"next_token": page["next_token"]}) if page["next_token"] else []
    )


def test_pages_run_both_ways_and_the_last_has_no_token(api, estate, run):
    for data in (b"a", b"b", b"c", b"d"):
        estate.print(run, data)
    assert pages(api, run, limit=2) == [b"ab", b"cd"]
    assert pages(api, run, limit=3, descending=True) == [b"dcb", b"a"]


def test_times_bound_the_output_and_exclude_their_own_chunks(api, estate, run):
    for data in (b"a", b"b", b"c"):
        estate.print(run, data)
    first, _, last = (event["timestamp"] for event in poll(api, run)["logs"])
    assert pages(api, run, start_time=first, end_time=last) == [b"b"]


def test_a_page_is_bounded_in_bytes(api, estate, run):
    for _ in range(MAX_PAGE_BYTES // MAX_CHUNK_BYTES + 1):
        estate.print(run, bytes(MAX_CHUNK_BYTES))
    assert [len(page) for page in pages(api, run, limit=1000)] == [MAX_PAGE_BYTES, MAX_CHUNK_BYTES]


def test_diagnose_shows_the_jobs_events(api, run):
    assert b"pulling -> running" in pages(api, run, diagnose=True)[0]
