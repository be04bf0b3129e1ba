import pytest
from django.utils.html import strip_tags

from backends.models import Stock
from dstackd.core.models import User
from tests.support.browser import MARKUP, Console, text_of

URL = "/admin/offers/"


def table(console, **query):
    response = console.get(URL, query)
    assert response.context["form"].errors == {}
    shown = response.context["sections"][-1]
    return [dict(zip(shown.headers, row, strict=True)) for row in shown.rows]


@pytest.fixture
def viewer(api_as):
    api_as("vera", "viewer")
    return Console(User.objects.get(name="vera"))


def test_each_filter_narrows_the_offers_as_in_a_plan(viewer, api, sky):
    sky.add_host(gpus=8, price=16)
    everything = table(viewer, limit=500)
    cloud = next(row for row in everything if row["backend"] == "aws" and row["GPUs"] != "-")
    filters = [
        ({"gpu": "H100:8"}, lambda row: row["GPUs"].startswith("8 x H100")),
        ({"cpu": "16.."}, lambda row: row["CPUs"] >= 16),
        ({"memory": "..20GB"}, lambda row: int(row["memory"].split()[0]) <= 20),
        ({"max_price": "1"}, lambda row: float(row["an hour"][1:]) <= 1),
        ({"spot_policy": "spot"}, lambda row: row["spot"] == "yes"),
        ({"backends": "aws, gcp"}, lambda row: row["backend"] == "aws"),
        ({"regions": cloud["region"]}, lambda row: row["region"] == cloud["region"]),
        ({"instance_types": cloud["type"]}, lambda row: row["type"] == cloud["type"]),
        ({"fleets": "rack"}, lambda row: row["backend"] == "remote"),
        ({"creation_policy": "reuse"}, lambda row: row["backend"] == "remote"),
    ]

    for query, fits in filters:
        assert table(viewer, limit=500, **query) == list(filter(fits, everything)) not in ([], everything), (
            query
        )
    assert table(viewer, limit=2) == everything[:2]


def test_offers_are_grouped_by_gpu_with_the_price_of_one(viewer, estate):
    for gpus, price in ((8, 16), (2, 6), (0, 1)):
        estate.add_host(gpus=gpus, price=price)

    def groups(by):
        return [(row["GPU"], row["count"], row["a GPU an hour"]) for row in table(viewer, group_by=by)]

    assert groups("gpu") == [("H100", "2 to 8", "$2.00 to $3.00")]
    assert groups("gpu,count") == [("H100", "8", "$2.00"), ("H100", "2", "$3.00")]


def test_hosts_that_are_alike_share_a_row(viewer, estate):
    for gpus in (8, 8, 2):
        estate.add_host(gpus=gpus)

    assert [strip_tags(row["availability"]) for row in table(viewer)] == ["2 idle", "idle"]


def test_a_backends_problem_is_shown_above_the_offers_as_text(viewer, sky):
    assert "Some offers may be missing" not in text_of(viewer.get(URL))

    Stock.objects.update(trouble=MARKUP)

    for query in ("", "?group_by=gpu"):
        problems, offers = viewer.get(URL + query).context["sections"]
        assert [text for _, text in problems.rows] == [f"aws: {MARKUP}"]
        assert offers.rows
        assert viewer.shows_markup_as_text(URL + query)


def test_a_bad_filter_is_named_and_kept(viewer):
    for field, value in (("gpu", "H100::"), ("memory", "lots"), ("backends", "mars"), ("max_price", "nan")):
        response = viewer.get(URL, {field: value})
        assert list(response.context["form"].errors) == [field]
        assert f'value="{value}"' in response.text


def test_a_stranger_gets_no_offers_of_a_project(api_as, estate):
    estate.add_host(gpus=8)
    api_as("sam")
    stranger = Console(User.objects.get(name="sam"))

    for query in ({}, {"project": "main"}):
        assert "x H100" not in text_of(stranger.get(URL, query))
