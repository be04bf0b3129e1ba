"""A service shares the admin's address, and must get nothing from that."""

import pytest

from tests.runs.proxy.marks import shares_server
from tests.support.browser import chromium_page
from tests.support.proxied import fetch
from tests.support.waiting import wait_until

pytestmark = shares_server

OK = "HTTP/1.1 200 OK\r\n"
PAGE = {
    "index.html": '<script type="module" src="app.js"></script><a href="next.html">next</a>',
    "next.html": "<h1>Next</h1>",
    "app.js": "document.title = await (await fetch('data.txt', {headers: {'X-Own': '1'}})).text()",
    "data.txt": "loaded",
}
# Each returns what it got at, or throws.
ATTEMPTS = {
    "read the admin": "(await fetch('/admin/', {credentials: 'include'})).text()",
    "read the API": "(await fetch('/api/server/get_info', {method: 'POST'})).text()",
    "reach into a window": "{ const w = open('/admin/'); await pause(); return w.document.title }",
    "reach into a frame": """{
        const frame = document.body.appendChild(document.createElement('iframe'));
        await new Promise(loaded => { frame.onload = loaded; frame.src = '/static/admin/css/base.css' });
        return frame.contentWindow.document.title }""",
    "set a cookie": "document.cookie = 'dstackd_csrf=' + 'a'.repeat(32) + '; path=/admin/logout/'",
}
SIGN_OUT = """() => {
    document.body.innerHTML = `<form method=post action=/admin/logout/>
        <input name=csrfmiddlewaretoken value=${'a'.repeat(32)}></form>`;
    document.forms[0].submit() }"""


def test_a_page_works_and_cannot_act_on_the_admin(server, launch, open_service, tmp_path):
    for name, text in PAGE.items():
        (tmp_path / name).write_text(text)
    site = launch(f"exec python3 -m http.server -b 127.0.0.1 -d {tmp_path} $DSTACKD_PORT", auth=False)
    wait_until(lambda: site.call().status == 200)

    with chromium_page(server.url) as first:
        page = first.context.browser.new_context(base_url=server.url).new_page()  # Here refusals are welcome.
        page.goto("/admin/")
        page.fill("[name=username]", "admin")
        page.fill("[name=password]", server.api.token)
        page.get_by_role("button", name="Sign in", exact=True).click()
        page.wait_for_url("/admin/")

        page.goto(f"{open_service.prefix}/")
        assert "dstackd_" not in page.content()
        page.goto(site.prefix)
        page.wait_for_function("document.title == 'loaded'")
        page.click("a")
        page.wait_for_selector("h1")

        pause = "const pause = () => new Promise(over => setTimeout(over, 300))"
        script = (
            "async () => {{ {}; try {{ await (async () => {})(); return true }} catch {{ return false }} }}"
        )
        assert [name for name, code in ATTEMPTS.items() if page.evaluate(script.format(pause, code))] == []
        with page.expect_response("**/admin/logout/") as refusal:
            page.evaluate(SIGN_OUT)
        assert refusal.value.status == 403
        page.wait_for_url("/admin/logout/")
        page.goto("/admin/")
        assert page.url == f"{server.url}/admin/"


COOKIES = {
    "a=1": "a=1",
    "a=1; Path=/; HttpOnly": "a=1; Path={prefix}/; HttpOnly",
    "a=1; Domain=example.com; pAtH = /admin/": "a=1; Path={prefix}/admin/",
    "a=1; Path={prefix}/x": "a=1; Path={prefix}/x",
    "dstackd_session=1; Path=/admin/": None,
    "=dstackd_csrf=1": None,
}


@pytest.mark.parametrize(("sent", "expected"), COOKIES.items())
def test_a_service_sets_cookies_only_for_itself(service, sent, expected):
    answer = service.raw(f"{OK}Set-Cookie: {sent.format(prefix=service.prefix)}\r\n\r\n")
    assert answer.headers["Set-Cookie"] == (expected and expected.format(prefix=service.prefix))


def test_a_service_cannot_lift_its_sandbox_or_speak_for_the_whole_site(service):
    sent = "Content-Security-Policy: sandbox allow-same-origin\r\nClear-Site-Data: *\r\nNEL: {}"
    headers = service.raw(f"{OK}{sent}\r\n\r\n", Origin="null").headers
    own, ours = headers.get_all("Content-Security-Policy")  # A browser enforces both.
    assert ("allow-same-origin" in own, "allow-same-origin" in ours) == (True, False)
    assert {name.lower() for name in headers} == {"content-security-policy", "date", "transfer-encoding"}


def test_the_host_name_for_services_has_no_sandbox_and_no_admin(server, open_service):
    def headers(host):
        return open_service.call(url=server.hasty_url, Host=host, Origin="null").headers

    assert headers("Apps.Test:80")["Content-Security-Policy"] is None
    assert headers("gpu.test")["Content-Security-Policy"] == "sandbox"
    assert headers("gpu.test")["Access-Control-Allow-Origin"] is None
    for host, statuses in {"gpu.test": [200, 200], "apps.test.": [404, 404]}.items():
        paths = ("/admin/login/", "/healthcheck")
        assert [fetch(server.hasty_url, path, headers={"Host": host}).status for path in paths] == statuses
