"""Code for jobs: archives, and git repositories that are served on loopback."""

import base64
import hashlib
import io
import os
import shutil
import ssl
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.keys import self_sign

GIT = shutil.which("git")
TOKEN = "t0ken-of-the-private-repo"
AWKWARD_FILES = {
    "crlf.txt": b"one\r\ntwo \r\n",
    "bom.csv": b"\xef\xbb\xbfa;b\r\n1;2",
    "utf-16.txt": "zwölf\r\n".encode("utf-16"),
    "weights.bin": bytes(range(256)) * 9,
    "empty": b"",
    "with space/naïve '名' $x.txt": b"odd\n",
    'dash/-rf "quoted"\\': b"odder\n",
    "long/" + "n" * 200: b"long\n",
}
_ENVIRONMENT = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "EMAIL": "test@example.com"}


def member(name, kind=tarfile.REGTYPE, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode = kind, len(content), 0o755 if kind == tarfile.DIRTYPE else 0o644
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def archive(files=None, *members):
    """Of files by their names, and then of other members."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        plain = [member(name, content=content) for name, content in (files or {}).items()]
        for info, content in [*plain, *members]:
            tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def digest(content):
    return hashlib.sha256(content).hexdigest()


def upload(api, content, *, repo=None, name=None):
    """As the client sends an archive of `files`, or with `repo` that repo's code. Returns the reply."""
    head = (
        f'--edge\r\nContent-Disposition: form-data; name="file"; filename="{name or digest(content)}"\r\n\r\n'
    )
    return api.request(
        f"repos/upload_code?repo_id={repo}" if repo else "/api/files/upload_archive",
        head.encode() + content + b"\r\n--edge--\r\n",
        headers={"Content-Type": "multipart/form-data; boundary=edge"},
    )


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read_files(folder):
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(name): (folder / name).read_bytes() for name in names if ".git" not in name.parts}


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output([GIT, *identity, *arguments], cwd=folder, env=_ENVIRONMENT)


def commit(folder, files):
    write_files(folder, files)
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "Change")
    return git(folder, "rev-parse", "HEAD").decode().strip()


class Repository:
    """Two commits on `main`, and one more on `side`."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        git(folder, "init", "--quiet", "--initial-branch=main")
        self.first = commit(folder, {"version": b"first\n", "crlf.txt": b"one\r\n", "obsolete": b"old\n"})
        self.second = commit(folder, {"version": b"second\n"})
        git(folder, "switch", "--quiet", "--create", "side")
        self.side = commit(folder, {"version": b"side\n"})
        git(folder, "switch", "--quiet", "main")

    def working_copy(self, folder, url):
        git(self.folder, "clone", "--quiet", ".", folder)
        git(folder, "remote", "set-url", "origin", url)
        return folder


class GitServer(ThreadingHTTPServer):
    """Serves the repositories in a folder. Under /private/ they need the token, and /stuck/ never answers."""

    def __init__(self, folder, *, tls=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.is_stuck, self.is_closing = threading.Event(), threading.Event()
        self.passwords = set()
        self.certificate = folder / "certificate.pem"
        if tls:
            self_sign("127.0.0.1", self.certificate, folder / "key.pem")
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.certificate, folder / "key.pem")
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02]).start()
        return self

    def __exit__(self, *_):
        self.is_closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        _, area, rest = path.split("/", 2)
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        self.server.passwords.add(password := login.partition(":")[2])
        if area == "stuck":
            self.server.is_stuck.set()
            self.server.is_closing.wait()
        elif area == "private" and password != TOKEN:
            head = 'WWW-Authenticate: Basic realm="git"\r\nContent-Type: text/plain'
            self._answer("401 Unauthorized", head.encode(), f"No such token: {password}\n".encode())
        else:
            self._ask_git(rest, query)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _ask_git(self, path, query):
        variables = {
            "GIT_PROJECT_ROOT": str(self.server.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": f"/{path}",
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        backend = subprocess.run(
            [GIT, "http-backend"], input=request, env=_ENVIRONMENT | variables, capture_output=True
        )
        head, _, body = backend.stdout.partition(b"\r\n\r\n")
        self._answer("404 Not Found" if b"Status: 404" in head else "200 OK", head, body)

    def _answer(self, status, head, body):
        self.wfile.write(f"HTTP/1.0 {status}\r\nContent-Length: {len(body)}\r\n".encode())
        self.wfile.write(head + b"\r\n\r\n" + body)


def wrap_git(folder, line):
    """Return a PATH whose `git` first runs a line of shell."""
    folder.mkdir()
    (folder / "git").write_text(f'#!/bin/sh\n{line}\nexec {GIT} "$@"\n')
    (folder / "git").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"
