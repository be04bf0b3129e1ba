"""The API and the admin."""

import re

from dstackd.core.models import User
from dstackd.webhooks import actions
from dstackd.webhooks.models import Delivery, Webhook
from tests.core.api.rows import everything_stored
from tests.support.browser import MARKUP, Console, list_url, row_url, text_of
from tests.support.deployments import Deployment
from tests.support.waiting import wait_until
from tests.webhooks.messages import is_signed, record

REFUSALS = [
    ({"name": "a b"}, "name of a webhook"),
    ({"name": "taken"}, "exists already"),
    ({"url": "ftp://127.0.0.1/private"}, "must begin with https://"),
    ({"url": "http://127.0.0.1/private\r\nX: y"}, "control character"),
    ({"url": "http://127.0.0.1:99999/private"}, "no valid host"),
    ({"url": "http://[/private"}, "no valid host"),
    ({"url": "http:///private"}, "no valid host"),
    ({"url": "http://127.0.0.1/" + "private" * 300}, "over the limit"),
    ({"kinds": ["runs"]}, "'runs' in `kinds`"),
    ({"kinds": ["user"]}, "'user' in `kinds`"),
    ({"kinds": ["run"], "statuses": ["idle"]}, "'idle' in `statuses`"),
    ({"kinds": ["secret"], "statuses": ["failed"]}, "have no status"),
]


def test_what_cannot_work_is_refused_without_showing_the_url(hooks, api, receiver, monkeypatch):
    hooks.add("taken")
    for fields, words in REFUSALS:
        message = api.refused("webhooks/create", {"name": "new", "url": receiver.url} | fields).message
        assert words in message
        assert "private" not in message
    monkeypatch.setattr(actions, "MAX_WEBHOOKS", 1)
    assert "the limit" in api.refused("webhooks/create", {"name": "new", "url": receiver.url}).message
    assert api.refused("webhooks/delete", {"names": ["taken", "absent"]}).code == "resource_not_exists"
    assert [webhook["name"] for webhook in api.post("webhooks/list")] == ["taken"]


def test_loopback_is_refused_at_save_however_it_is_spelled(hooks, api, receiver, settings):
    hooks.add()
    settings.WEBHOOK_NETWORKS = ()
    for host in ("127.0.0.1", "LOCALHOST", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "a.test@127.1"):
        url = f"http://{host}:{receiver.server_port}/"
        for route, name in (("create", "new"), ("update", "hook")):
            assert "is not public" in api.refused(f"webhooks/{route}", {"name": name, "url": url}).message


def test_the_url_and_the_secret_are_neither_stored_nor_shown(hooks, api, admin, receiver, caplog):
    secret = hooks.add(url=receiver.url.replace("//", "//ann:password@") + "/credential")["secret"]
    hooks.sweep()
    (listed,) = api.post("webhooks/list")
    pages = [Console(admin).read(row) for row in (Webhook.objects.get(), Delivery.objects.get())]
    shown = str([everything_stored(), listed, hooks.deliveries(), pages, caplog.text])
    assert listed["origin"] == receiver.url
    assert [text for text in (secret, "ann:password", "/credential") if text in shown] == []


def test_one_that_no_key_decrypts_is_still_listed(hooks, api, settings):
    hooks.add()
    settings.SECRET_KEYS = ["another key"]
    assert [webhook["origin"] for webhook in api.post("webhooks/list")] == ["(unreadable)"]


def test_a_projects_webhooks_are_its_admins_and_the_servers_the_global_admins(hooks, api_as, receiver):
    hooks.add()
    hooks.add("servers", route="/api/webhooks/create")
    hooks.sweep()
    owner, manager = api_as("owner", "admin"), api_as("manager", "manager")
    manager.refused("webhooks/list", status=403)
    owner.refused("/api/webhooks/list", status=403)
    assert [webhook["name"] for webhook in owner.post("webhooks/list")] == ["hook"]
    foreign = Delivery.objects.filter(webhook__name="servers").first()
    owner.refused("webhooks/send_again", {"name": "hook", "delivery_ids": [str(foreign.id)]})

    console = Console(User.objects.get(name="owner"))
    assert [str(row) for row in console.rows(Webhook)] == ["hook"]
    assert {str(row.webhook) for row in console.rows(Delivery)} == {"hook"}
    console.act("delete", foreign.webhook)
    console.act("send_again", foreign)
    console.post(
        list_url(Webhook) + "add/", {"project": "", "name": "mine", "url": receiver.url, "format": "json"}
    )
    assert (Webhook.objects.count(), Delivery.objects.filter(status="pending").count()) == (2, 0)
    assert Console(User.objects.get(name="manager")).get(list_url(Webhook)).status_code == 403


def test_a_deleted_project_takes_its_webhooks_along(hooks, api):
    hooks.add()
    hooks.sweep()
    api.post("/api/projects/delete", {"projects_names": ["main"]})
    assert not Webhook.objects.exists()


def test_the_admin_adds_tests_edits_and_deletes(hooks, admin, project, receiver):
    console, add = Console(admin), list_url(Webhook) + "add/"
    form = {"project": project.id, "name": "hook", "url": f"{receiver.url}/hook", "format": "json"}
    refused = text_of(console.post(add, form | {"kinds": ["run"], "statuses": ["idle"]}))
    assert "'idle' in `statuses`" in refused
    assert form["url"] in refused
    secret = re.search(r"whsec_[^<]+", text_of(console.post(add, form | {"kinds": ["run"]})))[0]
    webhook = Webhook.objects.get()
    console.act("send_test", webhook)
    hooks.sweep()
    console.act("send_again", Delivery.objects.get())
    hooks.sweep()
    assert [is_signed(posted, secret) for posted in receiver.posted] == [True, True]

    few = [len(console.list_queries(model)) for model in (Webhook, Delivery)]
    console.act("edit", webhook, url="", format="json")
    record(project, MARKUP)
    hooks.add("second")
    hooks.sweep()
    assert MARKUP in hooks.messages()
    assert console.shows_markup_as_text(row_url(Delivery.objects.get(payload__data__message=MARKUP)))
    assert [len(console.list_queries(model)) for model in (Webhook, Delivery)] == few

    assert re.search(r"whsec_[^<]+", text_of(console.act("new_secret", webhook)))[0] != secret
    console.act("switch_off", webhook)
    assert "Switch on" in console.read(webhook)
    console.act("delete", webhook)
    assert [str(row) for row in console.rows(Webhook)] == ["second"]


def test_a_whole_server_tells_of_a_failed_run(tmp_path, receiver):
    with Deployment.embedded(tmp_path, webhook_networks="127.0.0.1/32") as server:
        filters = {"kinds": ["run"], "statuses": ["failed"]}
        secret = server.api.post("webhooks/create", {"name": "hook", "url": receiver.url, **filters})[
            "secret"
        ]
        server.api.submit("exit 3", name="doomed")
        (posted,) = wait_until(lambda: receiver.posted)
        wait_until(
            lambda: server.api.post("webhooks/list_deliveries", {"name": "hook", "status": "delivered"})
        )
        assert "Traceback" not in server.log()
    assert is_signed(posted, secret)
    assert (posted.json["type"], posted.json["data"]["targets"][0]["name"]) == ("run.failed", "doomed")
