"""What a gateway's tests need: its machine in the lab, an ACME authority, a replica, and a client."""

import http.client
import json
import os
import re
import socket
import ssl
import subprocess
import urllib.request
from contextlib import suppress

from tests.support.cloud_hosts import LabHosts
from tests.support.keys import self_sign
from tests.support.machines import SYSTEM_PATH
from tests.support.ports import free_port
from tests.support.waiting import wait_until

DOMAIN = "gw.test"

# A lab host shares this machine's /etc, so its `sudo` grants nothing. What root would change lands in ~/root.
_ROOT_PROGRAMS = {
    "sudo": '#!/bin/sh\n[ "$1" = -n ] && shift && exec "$@"\n',
    "tee": '#!/bin/sh\nmkdir -p ~/root && cat >~/root/"${1##*/}"\n',
    "systemctl": '#!/bin/sh\nmkdir -p ~/root && echo "$*" >>~/root/systemctl\n',
    "sysctl": '#!/bin/sh\necho "$1" >/run/sysctl && cat /run/sysctl\n',
    "apt-get": """#!/bin/sh
case "$*" in
*" update") ;;
*" install certbot") mkdir -p ~/bin && ln -sf /usr/local/bin/packaged-certbot ~/bin/certbot ;;
*) echo "E: Unable to locate package" >&2; exit 100 ;;
esac
""",
    "packaged-certbot": """#!/usr/bin/python3
import os, sys
from certbot.main import main
os.environ["REQUESTS_CA_BUNDLE"] = "/run/authority.pem"
os.environ["RES_OPTIONS"] = "attempts:0"  # It asks for its own full name, and the lab has no DNS.
sys.exit(main())
""",
}

# Answers with what it was asked. `/events` streams until a file appears. `/socket` upgrades, and echoes.
REPLICA = r"""
import json, os, threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
never = threading.Event()
class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        if self.path == "/socket":
            self.wfile.write(b"HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
            return self.wfile.writelines(self.rfile)
        if self.path == "/events":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: first\n\n")
            while not os.path.exists(os.environ["RELEASE"]):
                never.wait(0.05)
            return self.wfile.write(b"data: last\n\n")
        if self.path == "/stop-listening":
            self.server.shutdown()
            self.server.socket.close()
        size, left = 0, int(self.headers.get("Content-Length", 0))
        while size < left:
            size += len(self.rfile.read(min(left - size, 65536)))
        told = {"path": self.path, "headers": dict(self.headers), "size": size, "pid": os.getpid()}
        body = json.dumps(told | {"version": os.environ.get("VERSION")}).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    do_POST = do_GET
ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(os.environ["DSTACKD_PORT"])), Handler).serve_forever(0.05)
never.wait()
"""


def gateway_file(cloud, name="gate", **fields):
    usual = {"type": "gateway", "name": name, "backend": cloud.TYPE, "region": cloud.REGIONS[0]}
    return usual | {"domain": DOMAIN} | fields


class GatewayHosts(LabHosts):
    """Boots a machine without Docker as a gateway's, and points the authority's DNS at it."""

    def __init__(self, lab, authority=None):
        super().__init__(lab)
        self.authority, self.gateways, self._kernels = authority, [], []

    def boot(self, vm):
        if "needs_docker=no" not in vm.boot_script:
            return super().boot(vm)
        (user,) = re.findall(r"^user=(\w+)$", vm.boot_script, re.MULTILINE)
        path = f"/home/{user}/bin:/usr/local/bin:/usr/bin:/bin"
        host = self.lab.host(
            user=user, key_type="ed25519", programs=_ROOT_PROGRAMS, environment={"PATH": path}
        )
        os.mkfifo(host.folder / "run/sysctl")
        host.machine.give_to_user(host.folder / "run/sysctl")
        self._await_sysctl(host)
        if self.authority:
            (host.folder / "run/authority.pem").write_bytes(self.authority.own_certificate.read_bytes())
            self.authority.resolve_all_to(host.address)
        host.run("sh", "-c", vm.boot_script)
        self.by_id[vm.id] = host
        self.gateways.append(host)
        return host.address

    def reboot(self, host):
        """As systemd would: with the units that were enabled."""
        host.reboot()
        self._await_sysctl(host)
        (unit,) = re.findall(r"^enable (.*)$", (host.home / "root/systemctl").read_text(), re.MULTILINE)
        (command,) = re.findall(r"^ExecStart=(.*)$", (host.home / "root" / unit).read_text(), re.MULTILINE)
        host.start_daemon(*command.split())

    def _await_sysctl(self, host):
        """The one setting that is real: it belongs to the host's own network namespace."""
        fifo, sshd = host.folder / "run/sysctl", host.select(lambda process: process.name() == "sshd")[0]
        setting = "net.ipv4.ip_unprivileged_port_start=80"
        script = f'[ "$(cat {fifo})" = {setting} ] && echo 80 >/proc/sys/net/ipv4/ip_unprivileged_port_start'
        command = ["nsenter", f"--target={sshd.pid}", "--net", "--pid", "setsid", "--fork", "sh", "-c"]
        subprocess.run([*command, f"{script}; echo >{fifo}"], check=True, env={"PATH": SYSTEM_PATH})


class Authority:
    """Debian's pebble, with its DNS server. Its certificates are due for renewal from the start."""

    def __init__(self, folder, address):
        self._folder, self._address, self._processes = folder, address, []
        self._acme, self._management, self._dns, self._dns_management = (free_port() for _ in range(4))
        self.own_certificate = folder / "pebble.pem"
        self.directory = f"https://{address}:{self._acme}/dir"

    def __enter__(self):
        key, configuration = self._folder / "pebble.key", self._folder / "pebble.json"
        self_sign(self._address, self.own_certificate, key)
        settings = {
            "listenAddress": f"{self._address}:{self._acme}",
            "managementListenAddress": f"{self._address}:{self._management}",
            "certificate": str(self.own_certificate),
            "privateKey": str(key),
            "httpPort": 80,
            "tlsPort": 443,
            "certificateValidityPeriod": 86400,
        }
        configuration.write_text(json.dumps({"pebble": settings}))
        dns = f"127.0.0.1:{self._dns}"
        unused = ("-http01=", "-https01=", "-tlsalpn01=", "-defaultIPv6=")
        self._start(
            "pebble-challtestsrv", *unused, "-dns01", dns, f"-management=127.0.0.1:{self._dns_management}"
        )
        self._start("pebble", "-config", configuration, "-dnsserver", dns)
        self.trust = ssl.create_default_context(cadata=wait_until(self._root, what="pebble"))
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()

    def resolve_all_to(self, address):
        self._tell_dns("set-default-ipv4", ip=address)

    def resolve_elsewhere(self, host):
        """To the authority's own address, where nothing has port 80."""
        self._tell_dns("add-a", host=host, addresses=[self._address])

    def _tell_dns(self, path, **body):
        urllib.request.urlopen(
            f"http://127.0.0.1:{self._dns_management}/{path}", json.dumps(body).encode()
        ).close()

    def _start(self, *command):
        environment = {"PATH": SYSTEM_PATH, "PEBBLE_VA_NOSLEEP": "1", "PEBBLE_WFE_NONCEREJECT": "0"}
        with (self._folder / "pebble.log").open("ab") as log:
            self._processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    def _root(self):
        context = ssl.create_default_context(cafile=self.own_certificate)
        url = f"https://{self._address}:{self._management}/roots/0"
        with suppress(OSError), urllib.request.urlopen(url, context=context) as response:
            return response.read().decode()


class Visitor:
    """Asks one address for any host. With `trust`, by HTTPS."""

    def __init__(self, address, *, trust=None, token=None, port=None):
        self.address, self.trust, self.token = address, trust, token
        self.port = port or (443 if trust else 80)

    def connect(self, name):
        connection = http.client.HTTPConnection(f"{name}.{DOMAIN}")
        connection.auto_open = False  # The name is in no DNS.
        connection.sock = socket.create_connection((self.address, self.port), timeout=60)
        if self.trust:
            connection.sock = self.trust.wrap_socket(connection.sock, server_hostname=connection.host)
        return connection

    def open(self, name, path="/", body=None, *, on=None, **headers):
        headers = {key.replace("_", "-"): value for key, value in headers.items()}
        if self.token:
            headers.setdefault("Authorization", f"Bearer {self.token}")
        connection = on or self.connect(name)
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection.getresponse()

    def ask(self, *arguments, **options):
        """The status, and the JSON if it is that."""
        with self.open(*arguments, **options) as response:
            content = response.read()
        return response.status, json.loads(content) if content.startswith(b"{") else content

    def wait_for(self, name, status=200, path="/"):
        def answer():
            with suppress(OSError):
                reply = self.ask(name, path)
                return reply[0] == status and reply

        return wait_until(answer, timeout=60, what=f"{name} to answer {status}")[1]
