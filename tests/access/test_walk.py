"""Every route, page and action, as every role and as a stranger. The proxy's own tests cover its routes."""

import re
from contextlib import contextmanager
from ipaddress import ip_network

import pytest
from django.apps import apps
from django.contrib.admin import site
from django.contrib.messages import get_messages
from django.db import connection, transaction
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import get_resolver, reverse

from dstackd.core.actions.projects import create_project
from dstackd.core.actions.users import add_token, create_user
from dstackd.core.models import Event, GlobalRole, Member, Project, Token, User
from dstackd.schedule import add_missing_sweeps
from dstackd.webhooks.actions import create_webhook, send_test
from fleets.exports import create_export
from fleets.models import Export, Fleet, ImportedFleet
from fleets.models.audit import Orphan
from runs.models import Job
from tests.access.rules import ACTIONS, PAGES, ROUTES, STANDINGS, allows
from tests.support.api import Api, task
from tests.support.browser import Console, list_url
from tests.support.estate import BARE_FLEET
from tests.support.gateways import gateway_file

PRIVATE = "hush"  # In the name of all that is inside the project.
SECRET = "the-literal-secret"

_REDIRECTS = ("", "^api/", "admin/(?P<url>.*)$", "admin/logout/")
_REFUSALS = re.compile(r"This takes the role|Those .* do not exist")
_WRITE = re.compile(r'(\d+ times: )?(INSERT INTO|UPDATE|DELETE FROM) "(?!django_session|core_token)')


def patterns(urls=None, prefix=""):
    for url in urls or get_resolver().url_patterns:
        if hasattr(url, "url_patterns"):
            yield from patterns(url.url_patterns, prefix + str(url.pattern))
        elif (pattern := prefix + str(url.pattern)) not in _REDIRECTS and not pattern.endswith("object_id>/"):
            yield pattern, url


def routes():
    """By their names in the rules, each with its method and a path."""
    for pattern, url in patterns():
        if not pattern.startswith("admin/"):
            name = re.sub(r"<.*?>", "NAME", pattern.replace("api/project/<slug:project_name>", "P"))
            methods = getattr(getattr(url.callback, "view_class", None), "http_method_names", ["get"])
            path = re.sub(r"<.*?>", "x", pattern.replace("<slug:project_name>", f"{PRIVATE}-lab"))
            yield name, methods[0].upper(), f"/{path}"


def pages():
    """By their names in the rules, each with its URL's name and the model whose row it takes."""
    for pattern, url in patterns():
        if page := getattr(url.callback, "model_admin", None):
            kind = url.name.rpartition("_")[2]
            yield f"{page.opts.label}/{kind}", url.name, page.model if kind == "change" else None
        elif pattern.startswith("admin/"):
            yield url.name, url.name, Job if "job_id" in pattern else None


def test_the_rules_know_every_route_page_and_action():
    actions = {f"{page.opts.label}/{action}" for page in site._registry.values() for action in page.actions}

    assert {name for name, *_ in routes()} == set(ROUTES)
    assert {name for name, *_ in pages() if not name.endswith("/add") or name in PAGES} == set(PAGES)
    assert actions == set(ACTIONS)


@pytest.fixture
def cloud(start_cloud):
    return start_cloud("gcp")


@pytest.fixture
def project(admin):
    return create_project(f"{PRIVATE}-lab", owner=admin, actor=None)


@pytest.fixture
def api(admin, project):
    return Api.in_process(add_token(admin, actor=None)).using(project=project.name)


@pytest.fixture
def row_of(admin, project, api, sky, settings):
    """Fills the project with a row of each kind, and gives the way to them."""
    settings.WEBHOOK_NETWORKS = [ip_network("127.0.0.0/8")]
    sky.add_host(f"{PRIVATE}-rack")
    sky.start(run := api.submit(name=f"{PRIVATE}-run", type="service", port=80, env={"KEY": SECRET}))
    sky.print(run, PRIVATE.encode())
    sky.apply(f"{PRIVATE}-pool", nodes=1, env={"KEY": SECRET})
    sky.work()
    api.post(
        "parameter_sweeps/submit", {"name": f"{PRIVATE}-grid", "run_spec": task(), "envs": [{"KEY": SECRET}]}
    )
    place = {"backend": sky.cloud.TYPE, "region": sky.cloud.REGIONS[0]}
    api.post("volumes/create", {"configuration": {"name": f"{PRIVATE}-disk", "size": "10GB", **place}})
    api.post("gateways/create", {"configuration": gateway_file(sky.cloud, f"{PRIVATE}-gate")})
    api.post("secrets/create_or_update", {"name": f"{PRIVATE}_key", "value": SECRET})
    api.post("allowances/set", {"username": "admin", "max_active_runs": 9})
    create_webhook(project, f"{PRIVATE}-hook", f"http://127.0.0.1:1/{SECRET}", actor=admin)
    send_test(project, f"{PRIVATE}-hook", actor=admin)
    found = {"created_at": sky.now, "seen_at": sky.now, "provider_id": sky.account.provider_id, **place}
    Orphan.objects.create(account=sky.account, is_traced=True, kind="machine", resource_id=PRIVATE, **found)
    add_missing_sweeps()
    chosen = {Project: project, User: admin, Token: admin.tokens.get(), Member: project.members.get()}
    chosen[Event] = Event.objects.filter(targets__name=f"{PRIVATE}-run").first()
    lender = create_project("lender", owner=admin, actor=None)
    chosen[ImportedFleet] = ImportedFleet.objects.create(
        project=lender, name="lent", kind="ssh", spec=BARE_FLEET
    )
    create_export(lender, "loan", fleets=["lent"], importers=[project.name], actor=admin)
    chosen[Export] = create_export(project, f"{PRIVATE}-export", fleets=[], importers=[], actor=admin)
    chosen[Fleet] = project.fleets.first()
    return lambda model: chosen.get(model) or model.objects.first()


@contextmanager
def undone():
    """Gives the list of what was written, and takes that back."""
    writes = []
    with transaction.atomic(), CaptureQueriesContext(connection) as queries:
        yield writes
        writes += [query["sql"] for query in queries if _WRITE.match(query["sql"])]
        transaction.set_rollback(True)


@pytest.mark.parametrize("standing", STANDINGS)
def test_each_standing_gets_what_the_rules_give_it_and_no_more(standing, project, row_of):
    role = GlobalRole.ADMIN if standing == "global" else GlobalRole.USER
    user = create_user("visitor", global_role=role, actor=None)
    if standing in ("viewer", "user", "manager", "admin"):
        Member.objects.create(project=project, user=user, role=standing)
    is_stranger = standing == "stranger"
    api = Api.in_process("" if is_stranger else add_token(user, actor=None))
    walks = [
        (ROUTES, walk_routes(api)),
        (PAGES, walk_pages(Client() if is_stranger else Console(user), row_of)),
        (ACTIONS, walk_actions(Client() if is_stranger else Console(user), row_of)),
    ]
    hidden = [PRIVATE] * (not allows("viewer", standing)) + [SECRET] * (not allows("user", standing))

    faults = []
    for rules, walk in walks:
        for name, visit in walk:
            with undone() as writes:
                is_let_in, response = visit()
            if is_let_in != (name in rules and allows(rules[name], standing)):
                faults.append(f"{name} {'lets in' if is_let_in else 'keeps out'}")
            if writes and not is_let_in:
                faults.append(f"{name} refuses, and writes {writes}")
            faults += [f"{name} shows {word}" for word in hidden if word.encode() in response]
    assert faults == []


def test_an_admin_of_another_project_is_an_outsider_here(project, row_of):
    user = create_user("visitor", global_role=GlobalRole.USER, actor=None)
    create_project("own", owner=user, actor=None)
    visits = [*walk_routes(Api.in_process(add_token(user, actor=None))), *walk_pages(Console(user), row_of)]

    for name, visit in [*visits, *(actions := list(walk_actions(Console(user), row_of)))]:
        with undone() as writes:
            is_let_in, response = visit()
        assert PRIVATE.encode() not in response, name
        if (name, visit) in actions or name.startswith("P/") or name.endswith("/change"):
            assert (is_let_in, writes) == (False, []), name


def walk_routes(api):
    def visit(method, path):
        reply = api.request(path, method=method)
        assert reply.status < 500 or path == "/readiness", path
        return reply.status not in (401, 403), reply.content.replace(f"'{PRIVATE}-lab'".encode(), b"")

    return [(name, lambda call=call: visit(*call)) for name, *call in routes()]


def walk_pages(browser, row_of):
    def visit(name, url_name, model):
        url = reverse(f"admin:{url_name}", args=[row_of(model).pk] if model else [])
        response = browser.get(url, {"q": "h"} if name == "runs_job_search" else {})
        if PAGES.get(name) == "stranger":  # They lead to and from a sign-in.
            return "next=" not in response.get("Location", ""), response.getvalue()
        if response.status_code != 200:
            assert browser.post(url, {"save": ""}).status_code in (302, 403, 404, 405), name
        return response.status_code == 200, response.getvalue()

    return [(page[0], lambda page=page: visit(*page)) for page in pages()]


def walk_actions(browser, row_of):
    def visit(name):
        label, action = name.split("/")
        row = row_of(apps.get_model(label))
        response = browser.post(list_url(row), {"action": action, "_selected_action": row.pk, "index": 0})
        told = " ".join(map(str, get_messages(response.wsgi_request)))
        is_sent_away = response.status_code == 403 or "/admin/login/" in response.get("Location", "")
        return not (is_sent_away or _REFUSALS.search(told)), response.getvalue() + told.encode()

    return [(name, lambda name=name: visit(name)) for name in ACTIONS]
