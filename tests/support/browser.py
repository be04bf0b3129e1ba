"""The admin as its users meet it: in Chromium, or through Django's test client."""

import html
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from playwright.sync_api import sync_playwright

MARKUP = "<script>alert(1)</script>"

_LAUNCHER = Path(__file__).with_name("chromium")
_STAY_OFF_THE_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium_page(url, **options):
    """Fails on the way out if a script crashed, or a page or its files did not load from loopback."""
    is_installed = shutil.which("chromium") or shutil.which("chromium-browser")
    assert is_installed, "The browser tests need Chromium. Install the package `chromium`."
    problems = []

    def check(response):
        if response.status >= 400 and not response.url.endswith("/favicon.ico"):
            problems.append(f"{response.status} {response.url}")

    def check_origin(request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", None):
            problems.append(f"from outside: {request.url}")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=_LAUNCHER, args=_STAY_OFF_THE_NETWORK)
        page = browser.new_page(base_url=url, viewport={"width": 1400, "height": 900}, **options)
        page.on("response", check)
        page.on("request", check_origin)
        page.on("pageerror", lambda error: problems.append(f"{page.url}: {error!r} {error.stack}"))
        yield page
    assert not problems, problems


def list_url(model):
    return f"/admin/{model._meta.app_label}/{model._meta.model_name}/"


def row_url(row):
    return f"{list_url(row)}{row.pk}/change/"


def text_of(response):
    assert response.status_code == 200
    return html.unescape(response.text)


class Console(Client):
    """Django's test client, signed in to the admin."""

    def __init__(self, user):
        super().__init__()
        self.force_login(user)

    def read(self, row):
        return text_of(self.get(row_url(row)))

    def rows(self, model, **query):
        return list(self.get(list_url(model), query).context["cl"].result_list)

    def act(self, action, *rows, confirmed=True, **fields):
        form = {"action": action, "_selected_action": [row.pk for row in rows]}
        form |= fields and fields | {"save": ""}
        return self.post(list_url(rows[0]), form | ({"confirmed": ""} if confirmed else {}), follow=True)

    def list_queries(self, model):
        return self.queries_of(list_url(model))

    def queries_of(self, url):
        self.get(url)  # The first look may fill Django's cache of content types.
        with CaptureQueriesContext(connection) as queries:
            assert self.get(url).status_code == 200
        return [query["sql"] for query in queries]

    def shows_markup_as_text(self, url):
        page = self.get(url).text
        return html.escape(MARKUP) in page and MARKUP not in page
