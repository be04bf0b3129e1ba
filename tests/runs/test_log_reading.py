import tracemalloc
import zlib

import pytest
from django.urls import reverse

from dstackd.core.models import User
from fleets.models import OutputChunk
from runs.log_reading import BLOCK_BYTES, MAX_MATCHES, SEARCH_STEP_BYTES, WINDOW_BYTES, Log
from runs.models import Job
from tests.support.browser import Console


@pytest.fixture
def job(api, estate):
    estate.add_host()
    estate.start(api.submit(name="train"))
    return Job.objects.get()


@pytest.fixture
def log_of(job):
    """Stores the chunks as the job's output."""

    def store(*chunks):
        rows, offset, packed = [], 0, {data: zlib.compress(data, 1) for data in set(chunks)}
        for data in chunks:
            fields = {"size": len(data), "compressed": packed[data], "received_at": job.submitted_at}
            rows.append(OutputChunk(allocation_id=job.id, offset=offset, **fields))
            offset += len(data)
        OutputChunk.objects.all().delete()
        OutputChunk.objects.bulk_create(rows)
        return Log(job.id)

    return store


def cut(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def find_all(log, phrase):
    matches, start = [], 0
    while start is not None:
        findings = log.search(phrase, start)
        matches, start = matches + findings.matches, findings.next_offset
    return matches


def test_a_window_shows_what_a_terminal_would_and_keeps_the_unfinished_line_apart(log_of):
    printed = b"\x1b[31m10%\r100%\x1b[0m\r\n\x1b]0;title\x07bad \xff\0byte\n1/9\r2/9"
    log = log_of(*cut(printed, 3))

    window = log.window_before(log.size)

    assert (window.text, window.unfinished) == ("100%\nbad \ufffdbyte\n", "2/9")
    assert printed[window.end :] == b"1/9\r2/9"


@pytest.mark.parametrize("line", ["größe {}\n", "€"], ids=["lines", "one endless line"])
def test_windows_forwards_add_up_to_the_log(log_of, line):
    text = "".join(line.format(number) for number in range(50_000))
    log = log_of(*cut(text.encode(), 9973))

    windows = [log.window_from(0)]
    while not windows[-1].is_last:
        windows.append(log.window_from(windows[-1].end))

    assert "".join(window.text + window.unfinished for window in windows) == text
    assert len(windows) > log.size // WINDOW_BYTES > 1


def test_windows_backwards_add_up_to_the_log_and_start_with_a_line(log_of):
    text = "".join(f"größe {number}\n" for number in range(20_000))
    log = log_of(*cut(text.encode(), 9973))

    windows = [log.window_before(log.size)]
    while windows[0].start:
        windows.insert(0, log.window_before(windows[0].start))

    assert "".join(window.text for window in windows) == text
    assert [window.text[:5] for window in windows] == ["größe"] * 5


def test_a_search_ignores_case_and_colours_and_takes_its_phrase_literally(log_of):
    log = log_of(b"lossXX\nstep 1\r\x1b[1mLo", b"ss\x1b[0m.* \xc3\x9cbel\rstep 2\n")

    ((offset, *parts),) = (vars(match).values() for match in find_all(log, "loss.* ü"))

    assert (offset, parts) == (7, ["", "Loss.* Ü", "bel"])


@pytest.mark.parametrize("filler", [b"\n", b"."], ids=["lines", "one endless line"])
def test_a_search_finds_what_lies_across_two_blocks(log_of, filler):
    lead = (b"." * 1023 + filler) * (BLOCK_BYTES // 1024)
    log = log_of(lead[:-3], b"needle", lead)

    assert [match.found for match in find_all(log, "needle")] == ["needle"]


def test_a_search_goes_on_where_it_had_found_enough(log_of):
    log = log_of(b"hit\n" * (MAX_MATCHES + 5))

    assert len(log.search("hit", 0).matches) == MAX_MATCHES
    assert [match.offset for match in find_all(log, "hit")] == list(range(0, log.size, 4))


def test_a_large_log_is_searched_and_downloaded_in_little_memory(admin, job, log_of):
    chunk, console = (b"." * 1023 + b"\n") * 256, Console(admin)
    log = log_of(*[chunk] * 200, b"the needle")
    response = console.get(reverse("admin:runs_job_download", args=[job.id]))

    tracemalloc.start()
    try:
        (match,) = find_all(log, "needle")
        downloaded = sum(map(len, response.streaming_content))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert (match.offset, downloaded) == (200 * len(chunk), log.size)
    assert log.search("needle", 0).next_offset == SEARCH_STEP_BYTES
    assert peak < log.size / 4


def test_only_the_projects_members_read_a_log(api_as, job, log_of):
    log_of(b"the output\n")
    api_as("vera", "viewer"), api_as("sam")
    viewer, stranger = (Console(User.objects.get(name=name)) for name in ("vera", "sam"))

    for name in ("log", "search", "download"):
        url = reverse(f"admin:runs_job_{name}", args=[job.id], query={"q": "output"})
        assert b"output" in viewer.get(url).getvalue()
        assert stranger.get(url).status_code == 404


def test_a_bad_offset_or_phrase_is_refused(admin, job):
    console = Console(admin)
    for name, query in (
        ("log", "from=-1"),
        ("log", f"before={'9' * 30}"),
        ("search", "q="),
        ("search", "q=a&from=²"),
    ):
        assert console.get(f"{reverse(f'admin:runs_job_{name}', args=[job.id])}?{query}").status_code == 400
