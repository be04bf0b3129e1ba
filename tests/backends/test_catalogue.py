import base64
import io
import threading
import zipfile
from datetime import timedelta

import pytest
from django.utils import timezone

from backends import catalogue_sources
from backends.catalogue import BrokenCatalogue
from backends.catalogue_copies import load_prices
from backends.catalogue_sources import fetch_edition
from backends.deadlines import Deadline
from backends.models import CatalogueCopy
from backends.offers import Gpu, Hardware, PriceRow
from tests.backends.support import rows
from tests.support.clouds import CATALOGUE_HEADER, publish_catalogue
from tests.support.feeds import serve_catalogue

ROW = "g5.xlarge,us-east-1,1.0,4,16.0,1,A10G,24.0,False,,nvidia,,x86,{}"
TEXT = f"{CATALOGUE_HEADER}\n{ROW}\n"
A10G = PriceRow(
    "g5.xlarge",
    "us-east-1",
    1.0,
    False,
    Hardware(4, 16384, 0, (Gpu("nvidia", "A10G", 24576, (8, 6)),), "x86"),
)


def row(**cells):
    return ",".join((dict(zip(CATALOGUE_HEADER.split(","), ROW.split(","), strict=True)) | cells).values())


def zipped(name, text):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as entries:
        entries.writestr(name, text)
    return archive.getvalue()


def test_each_column_is_read_and_equal_hardware_is_one_object():
    other = 'c7g.large,eu-west-1,0.07,2,0.5,0,,,True,30,,one two,arm,"{""fabrics"": [""a"", ""b""]}"'

    first, second, third = rows(ROW, other, row(location="us-east-2"))

    assert first == A10G
    assert second == PriceRow(
        "c7g.large",
        "eu-west-1",
        0.07,
        True,
        Hardware(2, 512, 30720, (), "arm"),
        {"one", "two"},
        {"fabrics": ["a", "b"]},
    )
    assert third.hardware is first.hardware


GPUS = {
    ("H100", ""): ("nvidia", "H100", (9, 0)),
    ("NVIDIA H100 NVL", "NVIDIA"): ("nvidia", "H100NVL", (9, 0)),
    ("nvidia-tesla-t4", ""): ("nvidia", "t4", (7, 5)),
    ("A100", ""): ("nvidia", "A100", (8, 0)),
    ("L40S", ""): ("nvidia", "L40S", (8, 9)),
    ("RTXPRO6000", ""): ("nvidia", "RTXPRO6000", (12, 0)),
    ("X9000", ""): ("nvidia", "X9000", None),
    ("MI300X", "amd"): ("amd", "MI300X", None),
    ("tpu-v4-8", ""): ("google", "v4-8", None),
}


def test_a_gpu_has_the_name_that_a_run_asks_for_and_its_compute_capability():
    found = rows(*(row(gpu_name=name, gpu_vendor=vendor) for name, vendor in GPUS))

    gpus = [it.hardware.gpus[0] for it in found]
    assert [(gpu.vendor, gpu.name, gpu.compute_capability) for gpu in gpus] == list(GPUS.values())


BAD_ROWS = {
    "`price`": [row(price=price) for price in ("", "cheap", "nan", "inf", "-1")],
    "`cpu`": [row(cpu="2.5")],
    "`spot`": [row(spot="")],
    "`gpu_count`": [row(gpu_count="99999999")],
    "`gpu_name`": [row(gpu_name="")],
    "`gpu_memory`": [row(gpu_memory="")],
    "`instance_name`": [row(instance_name="a\0b"), row(instance_name="")],
    "`provider_data`": [row(provider_data="[]"), row(provider_data="[" * 5000)],
    "riscv": [row(cpu_arch="riscv")],
    "cells": [ROW[:20], f"{ROW},more", f'"{ROW}'],
}


def test_a_bad_row_is_skipped_and_counted_and_spoils_no_other():
    for cause, lines in BAD_ROWS.items():
        for line in lines:
            prices = rows(ROW, line, "", ROW)
            assert (prices.rows, prices.skipped) == ([A10G, A10G], 1), line
            assert prices.first_flaw.startswith("line 3: ")
            assert cause in prices.first_flaw


# The file, its content, and what names it.
LOCAL = {
    "a folder of plain files": ("aws.csv", TEXT.encode(), "{folder}"),
    "a file URL": ("aws.csv", TEXT.encode(), "file://{folder}/"),
    "one file": ("prices.csv", TEXT.encode(), "{folder}/prices.csv"),
    "one zip": ("all.ZIP", zipped("all/AWS.csv", TEXT), "{folder}/all.ZIP"),
    "a BOM and CRLF": ("AWS.CSV", TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "{folder}"),
    "UTF-16 with tabs": ("aws.csv", TEXT.replace(",", "\t").encode("utf-16"), "{folder}"),
    "a spreadsheet's": (
        "aws.csv",
        TEXT.replace(",", ";").replace("False", "FALSE").replace("price", "Price").encode(),
        "{folder}",
    ),
}


@pytest.mark.parametrize(("name", "content", "source"), LOCAL.values(), ids=LOCAL)
def test_a_local_catalogue_is_read_as_people_save_it(tmp_path, name, content, source):
    (tmp_path / name).write_bytes(content)

    assert fetch_edition(source.format(folder=tmp_path), "aws").read().rows == [A10G]


BROKEN = {
    "No such file": ("other", b"", "{folder}/absent"),
    "neither aws/version nor aws.csv": ("gcp.csv", TEXT.encode(), "{folder}"),
    "the one file gcp.csv": ("gcp.csv", TEXT.encode(), "{folder}/gcp.csv"),
    "lacks these columns in its first line: price": (
        "aws.csv",
        TEXT.replace("price", "cost").encode(),
        "{folder}",
    ),
    "has no rows": ("aws.csv", CATALOGUE_HEADER.encode(), "{folder}"),
    "no valid row .line 2: `price`": ("aws.csv", TEXT.replace("1.0", "x").encode(), "{folder}"),
    "cannot be unpacked": ("aws.zip", zipped("aws.csv", TEXT)[:-30], "{folder}"),
    "without aws.csv": ("aws.zip", zipped("gcp.csv", TEXT), "{folder}"),
    "over the limit of 1 MiB": ("aws.zip", zipped("aws.csv", "x" * 2**21), "{folder}"),
    "`version` file": ("aws/version", b"../elsewhere", "{folder}"),
    "no path, nor an http": ("other", b"", "s3://bucket"),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_catalogue_names_its_cause(tmp_path, monkeypatch, cause):
    name, content, source = BROKEN[cause]
    monkeypatch.setattr(catalogue_sources, "MAX_BYTES", 2**20)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)

    with pytest.raises(BrokenCatalogue, match=cause):
        fetch_edition(source.format(folder=tmp_path), "aws").read()


@pytest.fixture
def feed(db, tmp_path, settings):
    publish_catalogue(tmp_path, "aws", [ROW, "broken"], version="1")
    with serve_catalogue(tmp_path) as server:
        settings.CATALOGUE_URL = server.url
        yield server


def prices_after(minutes, within=timedelta(seconds=30)):
    return load_prices("aws", Deadline(within), now=timezone.now() + timedelta(minutes=minutes))


def test_the_version_is_checked_every_15_minutes_and_only_a_new_one_is_downloaded(feed, tmp_path):
    assert prices_after(0).rows.rows == prices_after(14).rows.rows == prices_after(16).rows.rows == [A10G]
    assert feed.asked == ["/aws/version", "/aws/1/catalog.zip", "/aws/version"]
    assert CatalogueCopy.objects.get().skipped == 1

    publish_catalogue(tmp_path, "aws", [row(price="2")], version="2")

    assert [it.price for minutes in (30, 32, 33) for it in prices_after(minutes).rows] == [1, 2, 2]


def break_off(handler):
    handler.send_response(200)
    handler.send_header("Content-Length", "100")
    handler.end_headers()
    handler.wfile.write(b"2")


MISHAPS = {
    "answered 503": lambda handler: handler.send_error(503),
    "broke off": break_off,
    "closed connection": lambda handler: None,
    "BadStatusLine": lambda handler: handler.wfile.write(b"nonsense\r\n"),
}


def test_the_last_good_copy_is_used_while_the_feed_is_down_or_broken(feed, tmp_path):
    prices_after(0)
    publish_catalogue(tmp_path, "aws", ["broken"], version="2")

    for number, (cause, feed.mishap) in enumerate([*MISHAPS.items(), ("no valid row", None)]):
        for prices in (prices_after(20 + 2 * number), prices_after(20 + 2 * number)):
            assert prices.rows.rows == [A10G]
            assert cause in prices.trouble

    publish_catalogue(tmp_path, "aws", [row(price="2")], version="2")
    prices = prices_after(31)
    assert ([it.price for it in prices.rows], prices.trouble) == ([2], "")


def test_a_feed_that_hangs_is_not_waited_for(feed):
    prices_after(0)
    released = threading.Event()
    feed.mishap = lambda _: released.wait(60)

    prices = prices_after(20, within=timedelta(seconds=0.05))

    released.set()
    assert (prices.rows.rows, "slow to answer" in prices.trouble) == ([A10G], True)


def test_another_source_is_read_at_once_even_with_the_same_version(feed, settings, tmp_path):
    prices_after(0)
    publish_catalogue(tmp_path / "mirror", "aws", [row(price="2")], version="1")
    settings.CATALOGUE_URL += "/mirror/"

    assert [it.price for it in prices_after(0).rows] == [2]


def test_a_login_and_a_query_in_the_url_are_sent_and_never_shown(feed, settings):
    settings.CATALOGUE_URL = settings.CATALOGUE_URL.replace("//", "//ann:s%40cret@") + "/all.csv?key=hush"

    with pytest.raises(BrokenCatalogue) as raised:
        prices_after(0)

    assert str(raised.value).endswith(f" {feed.url}/all.csv: the server answered 404")
    assert (feed.asked, base64.b64decode(feed.login.split()[1])) == (["/all.csv?key=hush"], b"ann:s@cret")
