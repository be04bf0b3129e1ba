"""The API and the admin."""

from django.db import connection
from django.test.utils import CaptureQueriesContext

from fleets.models import Instance
from fleets.models.gateways import Gateway
from tests.support.browser import MARKUP, Console, list_url, row_url

ACM = {"type": "acm", "arn": "arn:aws:acm:us-east-1:1:certificate/none"}
REFUSALS = [
    ({"name": "Gate"}, "name of a gateway"),
    ({"backend": "gcp"}, "no backend 'gcp'"),
    ({"region": "a/b"}, "`region`"),
    ({"region": "eu-north-1"}, "no region"),
    ({"instance_type": "a b"}, "`instance_type`"),
    ({"replicas": 2}, "`replicas`"),
    ({"load_balancer": {"type": "alb"}}, "`load_balancer`"),
    ({"certificate": {"type": "gcp-cm", "name": "c"}}, "`gcp-cm`"),
    ({"certificate": ACM}, "certificate"),
    ({"public_ip": False}, "`public_ip`"),
    *(
        ({"domain": domain}, "`domain`")
        for domain in (
            "",
            "a.test; }",
            "a\n.test",
            "a..test",
            "https://a.test",
            "é.test",
            "a." * 106 + "test",
        )
    ),
]


def defaults(api):
    return [gateway["name"] for gateway in api.post("gateways/list") if gateway["default"]]


def test_what_cannot_work_is_refused_by_name(house, api):
    for fields, words in REFUSALS:
        body = house.body(**fields)
        assert words in api.refused("gateways/apply", body).message
        assert words in api.refused("gateways/get_plan", {"spec": body["plan"]["spec"]}).message
    assert not Gateway.objects.exists()


def test_members_read_and_only_admins_change(house, api_as):
    house.apply()
    stranger, manager, admin = api_as("stranger"), api_as("manager", "manager"), api_as("boss", "admin")
    plan, named = house.body("new"), {"name": "gate"}
    for route, body in {"list": {}, "get": named}.items():
        stranger.refused(f"gateways/{route}", body, status=403)
        manager.post(f"gateways/{route}", body)
    changes = {
        "get_plan": {"spec": plan["plan"]["spec"]},
        "apply": plan,
        "create": house.body("newer")["plan"]["spec"],
        "set_default": named,
        "set_wildcard_domain": named | {"wildcard_domain": "a.test"},
        "delete": {"names": ["gate"]},
    }
    for route, body in changes.items():
        manager.refused(f"gateways/{route}", body, status=403)
        admin.post(f"gateways/{route}", body)


def test_a_project_has_at_most_one_default_and_the_first_gateway_is_it(house, api):
    house.apply("zero", default=False)
    assert defaults(api) == []
    as_old = {"X-API-VERSION": "0.20.7"}
    api.post("gateways/create", house.body("one", default=False)["plan"]["spec"], headers=as_old)
    house.apply("two")
    assert defaults(api) == ["one"]
    house.apply("three", default=True)
    house.apply("three", force=True)
    assert defaults(api) == ["three"]
    api.post("gateways/set_default", {"name": "two"})
    assert defaults(api) == ["two"]
    house.delete("two")
    assert defaults(api) == []
    assert "being deleted" in api.refused("gateways/set_default", {"name": "two"}).message


def test_only_the_domain_and_the_default_change_in_place_and_only_as_planned(house, api):
    seen = house.apply()

    def action(**fields):
        return api.post("gateways/get_plan", {"spec": house.body(**fields)["plan"]["spec"]})["action"]

    assert (action(domain="b.test", default=False), action(certificate=None)) == ("update", "create")
    assert "'certificate'" in api.refused("gateways/apply", house.body(seen=seen, certificate=None)).message
    updated = house.apply(seen=seen, domain="b.test")
    assert (updated["id"], updated["wildcard_domain"], updated["default"]) == (seen["id"], "b.test", True)
    assert "has changed" in api.refused("gateways/apply", house.body(seen=seen, domain="c.test")).message
    assert api.refused("gateways/create", house.body()["plan"]["spec"]).code == "resource_exists"
    assert api.refused("gateways/delete", {"names": ["gate", "none"]}).code == "resource_not_exists"
    assert house.get()["status_message"] is None


def test_a_gateway_keeps_its_backend_its_region_and_its_project(house, api, cloud):
    house.apply()
    for route, body in [
        ("backends/delete", {"backends_names": ["aws"]}),
        ("backends/update", cloud.config | {"regions": [cloud.REGIONS[1]]}),
        ("/api/projects/delete", {"projects_names": ["main"]}),
    ]:
        assert "still has the gateways 'gate'" in api.refused(route, body).message
    house.delete()
    house.work(1)
    api.post("/api/projects/delete", {"projects_names": ["main"]})


def test_the_list_takes_as_many_queries_for_many_as_for_one(house, api):
    counts = set()
    for name in ("one", "two", "three"):
        house.apply(name)
        with CaptureQueriesContext(connection) as queries:
            api.post("gateways/list")
        counts.add(len(queries))
    assert len(counts) == 1


def test_the_admin_shows_a_gateway_makes_it_the_default_and_deletes_it(house, api, admin):
    console = Console(admin)
    house.apply("first")
    row = house.start()
    Gateway.objects.update(status_message=MARKUP)
    assert "gateway.gate-0 (idle)" in console.read(row)
    assert console.shows_markup_as_text(row_url(row))
    assert row.address in console.read(Instance.objects.get(fleet=row.fleet))
    assert "gateway.gate" in console.read(row.fleet)

    console.act("make_default", row)
    assert defaults(api) == ["gate"]
    console.act("delete", row, confirmed=False)
    assert "being deleted" not in console.get(list_url(Gateway)).text
    console.act("delete", row)
    assert "being deleted" in console.get(list_url(Gateway)).text
