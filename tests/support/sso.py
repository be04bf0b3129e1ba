"""The OpenID provider of tests/standins/oidc_provider.py, and a person's visit to it."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import requests

from tests.standins import oidc_provider

CLIENT_SECRET = oidc_provider.SECRET


class Provider:
    def __init__(self, url):
        self.url, self.issuer = url, f"{url}/o"

    def register(self, server_url):
        form = {"redirect_uri": f"{server_url}/admin/sso/callback/"}
        requests.post(f"{self.url}/register", form, timeout=120).raise_for_status()

    def rotate_key(self):
        requests.post(f"{self.url}/rotate-key", timeout=120).raise_for_status()


@contextmanager
def running_provider(folder):
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "provider.log").open("w") as log:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(
            [sys.executable, "-P", Path(oidc_provider.__file__), str(listener.fileno()), folder],
            env={"PATH": os.environ["PATH"]},
            pass_fds=[listener.fileno()],
            stderr=log,
        )
    try:
        yield Provider(url)
    finally:
        process.kill()
        process.wait()


def visit(authorization_url, subject, email, *, verified=True):
    """Sign in at the provider, and return the URL to which it sends the browser back."""
    with requests.Session() as browser:
        form = {"sub": subject, "email": email, "email_verified": json.dumps(verified)}
        page = browser.get(authorization_url, timeout=120)
        assert "Subject" in page.text, page.text
        browser.post(page.url, form, allow_redirects=False, timeout=120).raise_for_status()
        return browser.get(authorization_url, allow_redirects=False, timeout=120).headers["Location"]
