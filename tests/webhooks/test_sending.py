from concurrent.futures import ThreadPoolExecutor, as_completed
from datetime import timedelta

import pytest
from django.db import connection

from dstackd.webhooks import sending
from dstackd.webhooks.collecting import collect_events
from dstackd.webhooks.models import Webhook
from tests.support.receivers import Receiver, answer, hang
from tests.support.waiting import wait_until
from tests.webhooks.messages import is_signed, record


def states(hooks, name="hook"):
    return [(it["status"], it["attempts"]) for it in hooks.deliveries(name)]


def test_a_former_secret_signs_for_a_day_more(hooks, api, receiver, project):
    old = hooks.add()["secret"]
    hooks.sweep()
    new = api.post("webhooks/rotate_secret", {"name": "hook"})["secret"]
    hooks.sweep()
    record(project, "é")
    hooks.sweep(hours=25)
    signers = [[secret for secret in (old, new) if is_signed(posted, secret)] for posted in receiver.posted]
    assert signers == [[old], [old, new], [new]]


def test_a_delivery_is_retried_under_one_id_until_it_is_given_up_and_can_be_sent_again(hooks, api, receiver):
    receiver.respond = answer(500, b"a private stack trace")
    hooks.add()
    hooks.sweep()
    (waiting,) = hooks.deliveries()
    assert (waiting["status"], waiting["error"]) == ("pending", "The receiver answered with the status 500.")
    assert waiting["due_at"] > waiting["attempted_at"]
    for _ in range(10):
        hooks.sweep(days=2)
    assert (states(hooks), len(receiver.posted)) == ([("failed", 10)], 10)
    receiver.respond = answer(204)
    api.post("webhooks/send_again", {"name": "hook", "delivery_ids": [waiting["id"]]})
    hooks.sweep()
    assert (states(hooks), api.post("webhooks/list")[0]["error"]) == ([("delivered", 1)], None)
    assert {posted.headers["webhook-id"] for posted in receiver.posted} == {waiting["payload"]["data"]["id"]}


def test_a_message_that_is_rejected_holds_up_no_other(hooks, receiver, project):
    receiver.respond = lambda handler: answer(400 if b"created" in handler.posted.body else 200)(handler)
    hooks.add()
    record(project, "next")
    hooks.sweep()
    assert [status for status, _ in states(hooks)] == ["pending", "delivered"]


def test_a_receiver_that_asks_for_a_pause_gets_it_but_for_a_test(hooks, api, receiver, project):
    receiver.respond = answer(429, Retry_After=1800)
    hooks.add()
    record(project, "next")
    hooks.sweep()
    hooks.sweep(minutes=15)
    assert states(hooks) == [("pending", 1), ("pending", 0)]
    api.post("webhooks/send_test", {"name": "hook"})
    hooks.sweep()
    assert [payload["type"] for payload in hooks.received()] == ["project.event", "webhook.test"]


def test_a_receiver_that_is_gone_switches_its_webhook_off(hooks, api, receiver, project):
    receiver.respond = answer(410)
    hooks.add()
    record(project, "next")
    hooks.sweep()
    hooks.sweep(days=1)
    assert states(hooks) == [("failed", 1), ("pending", 0)]
    assert "is switched off" in api.events()[-1]
    assert "Switch it on" in api.refused("webhooks/send_test", {"name": "hook"}).message


def test_a_worker_that_dies_after_sending_sends_again(hooks, monkeypatch):
    hooks.add()
    post = sending.post_json

    def post_and_die(*arguments, **options):
        post(*arguments, **options)
        raise SystemExit

    monkeypatch.setattr(sending, "post_json", post_and_die)
    with pytest.raises(SystemExit):
        hooks.sweep()
    monkeypatch.setattr(sending, "post_json", post)
    hooks.sweep()
    first, second = hooks.received()
    assert (first, states(hooks)) == (second, [("delivered", 1)])


def test_the_address_is_checked_again_at_each_attempt(hooks, receiver, settings):
    hooks.add()
    settings.WEBHOOK_NETWORKS = ()
    hooks.sweep()
    assert receiver.posted == []
    assert "DSTACKD_WEBHOOK_NETWORKS" in hooks.deliveries()[0]["error"]


def test_users_text_stays_text_in_slack(hooks, project):
    hooks.add(format="slack")
    record(project, "<!channel> <https://evil.test|click> & *bold*")
    hooks.sweep()
    message = hooks.received()[-1]
    assert (
        message["text"]
        == "project main in main: &lt;!channel&gt; &lt;https://evil.test|click&gt; &amp; *bold*"
    )
    assert (message["mrkdwn"], message["link_names"], message["unfurl_links"]) == (False, False, False)


def test_history_is_bounded(hooks, project, monkeypatch):
    monkeypatch.setattr(sending, "KEPT_DELIVERIES", 2)
    hooks.add()
    record(project, *"abc")
    hooks.sweep()
    assert [it["payload"]["data"]["message"] for it in hooks.deliveries()] == ["b", "c"]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(("failures", "threads"), [(0, 2), (1, 1)], ids=["in service", "failing"])
def test_receivers_that_hang_get_only_their_share_of_threads(hooks, settings, monkeypatch, failures, threads):
    settings.SLOW_THREADS = 8
    monkeypatch.setattr(sending, "TIME_LIMIT", timedelta(minutes=5))

    def work(webhook):
        sending.send_due(webhook["id"], now=hooks.now)
        connection.close()

    with ThreadPoolExecutor(4) as pool, Receiver(hang) as stuck:
        webhooks = [hooks.add(f"stuck-{number}", url=stuck.url) for number in range(4)]
        Webhook.objects.update(failures=failures)
        sound = hooks.add()
        collect_events(hooks.now)
        finished = as_completed([pool.submit(work, webhook) for webhook in webhooks], timeout=60)
        for _ in range(4 - threads):
            next(finished).result()
        wait_until(lambda: len(stuck.posted) == threads)
        work(sound)
        assert bool(hooks.received()) == bool(failures)
        stuck.released.set()
        for future in finished:
            future.result()
    hooks.sweep()
    assert hooks.received()
