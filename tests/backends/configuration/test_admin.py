import pytest
import yaml
from django.utils import timezone

from backends.models import Account, Stock
from backends.surveys import due_account_ids
from tests.support.browser import MARKUP, Console, list_url, row_url, text_of

ADD = f"{list_url(Account)}add/"


@pytest.fixture
def console(admin):
    return Console(admin)


def edit(console, account, text):
    form = {"action": "edit", "_selected_action": account.id, "config_yaml": text, "save": ""}
    return text_of(console.post(list_url(Account), form, follow=True))


def test_a_backend_is_added_and_edited_as_yaml_and_no_page_has_its_secret(console, project, cloud):
    def add(config):
        return text_of(
            console.post(ADD, {"project": project.id, "config_yaml": yaml.safe_dump(config)}, follow=True)
        )

    pages = [text_of(console.get(ADD)), add(cloud.wrong_config)]
    assert "were refused" in pages[-1]
    assert f"- {cloud.REGIONS[1]}" in pages[-1]
    pages.append(add(cloud.config))
    account = Account.objects.get()

    form = console.act("edit", account, confirmed=False)
    shown = form.context["form"]["config_yaml"].value()
    pages += [text_of(form), edit(console, account, shown + "tags: {team: vision}\r\n")]
    assert Account.objects.get().config == account.config | {"tags": {"team": "vision"}}
    assert "team: vision" in pages[-1]

    pages += [edit(console, account, yaml.safe_dump(cloud.config) + "["), edit(console, account, "type: gcp")]
    assert ("Invalid YAML" in pages[-2], "must stay 'aws'" in pages[-1]) == (True, True)
    for config in (cloud.config, cloud.wrong_config):
        assert config["creds"]["secret_key"] not in "".join(pages)


def test_the_list_shows_offers_and_trouble_and_a_backend_is_refreshed_and_deleted(console, account):
    Stock.objects.update(trouble=MARKUP)

    assert f"<dd>{Stock.objects.get().listing_count}</dd>" in console.read(account)
    assert console.shows_markup_as_text(list_url(Account))
    assert console.shows_markup_as_text(row_url(account))
    assert "packed_listings" not in "".join(console.list_queries(Account))

    console.act("refresh", account)
    assert due_account_ids(timezone.now()) == [account.id]

    console.act("delete", account, confirmed=False)
    assert console.rows(Account) == [account]
    console.act("delete", account)
    assert console.rows(Account) == []


def test_a_project_admin_adds_a_backend_but_not_as_the_server(api_as, project, cloud, django_user_model):
    api_as("bob", "admin")
    console = Console(django_user_model.objects.get(name="bob"))

    def add(config):
        form = {"project": project.id, "config_yaml": yaml.safe_dump(config)}
        return text_of(console.post(ADD, form, follow=True))

    assert "Only a global admin" in add(cloud.config | {"creds": {"type": "default"}})
    add(cloud.config)
    assert [account.name for account in Account.objects.all()] == [cloud.TYPE]
