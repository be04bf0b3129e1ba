"""nginx's configuration. Users' text is in it only if it is a plain word, or else byte by byte in hex.

It has no replica and no token, so neither a rollout nor a new member makes nginx close a connection.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from .folder import Folder
from .programs import Failure
from .protocol import Limit

SITE_HEADER = "X-Dstackd-Site"
MAX_MODEL_REQUEST_MIB = 64
HEADER_KIB = 32  # Of one line. nginx would not count by a key of 64.
MAX_HEAD_BYTES = 8 * HEADER_KIB * 1024  # nginx takes four such lines, and adds its own.
_MOST = 10**9  # nginx multiplies rates and bursts by 1000.
_LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
HOST = re.compile(rf"(?=.{{1,253}}\Z){_LABEL}(?:\.{_LABEL})*")
_PRIVATE_NETWORKS = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10")
_CLIMBS = r"^[^?]*(?:/|%2f)(?:\.|%2e){2}(?:[/?#]|%2f|$)"

_MAIN = """\
pid {nginx}/pid;
error_log {nginx}/error.log crit;
worker_processes auto;
events {{ worker_connections 16384; }}
http {{
    access_log off;
    server_tokens off;
    {temporary}
    server_names_hash_bucket_size 512;
    server_names_hash_max_size 4096;
    underscores_in_headers on;
    default_type application/json;
    keepalive_requests 1000000;
    keepalive_timeout {idle_seconds};
    large_client_header_buffers 4 {header_kib}k;
    client_max_body_size 0;
    send_timeout 5m;
    ssl_protocols TLSv1.2 TLSv1.3;
    ssl_session_cache shared:tls:4m;
    limit_req_status 429;

    {real_ip}
    real_ip_header X-Forwarded-For;
    geo $realip_remote_addr $is_trusted {{ default 0; {trusted} }}
    map $is_trusted:$http_x_forwarded_proto $client_scheme {{ default $scheme; 1:https https; }}
    map $http_upgrade $next_connection {{ default upgrade; "" close; }}
    map $http_authorization $credentials {{ default $http_authorization; "~^\\S++\\s++(.*\\S)" $1; }}

    upstream keeper {{ server unix:{traffic}; }}
    proxy_http_version 1.1;
    proxy_buffering off;
    proxy_request_buffering off;
    proxy_buffer_size 32k;
    proxy_buffers 4 32k;
    proxy_read_timeout 1h;
    proxy_send_timeout 1h;
    proxy_redirect off;
    proxy_ignore_headers X-Accel-Redirect X-Accel-Buffering;
    proxy_set_header Host $host;
    proxy_set_header Upgrade $http_upgrade;
    proxy_set_header Connection $next_connection;
    proxy_set_header Forwarded "";
    proxy_set_header X-Real-IP $remote_addr;
    proxy_set_header X-Forwarded-For $remote_addr;
    proxy_set_header X-Forwarded-Host $host;
    proxy_set_header X-Forwarded-Proto $client_scheme;
    proxy_set_header {site_header} $site;

    server {{
        listen {ports.http} default_server backlog=4096;
        listen {ports.https} default_server ssl backlog=4096;
        ssl_reject_handshake on;
        set $site "";
        location = /dstackd-configuration {{ return 200 "{mark}"; }}
        location / {{ {unknown} }}
    }}
{servers}}}
"""


@dataclass(frozen=True)
class Ports:
    http: str = "80"
    https: str = "443"

    @property
    def http_number(self) -> int:
        return int(self.http.rpartition(":")[2])


@dataclass(frozen=True)
class Server:
    """A service, or without `site_id` a model endpoint."""

    host: str
    site_id: str | None
    https: bool
    limits: Sequence[Limit] = ()


def render(folder: Folder, ports: Ports, servers: Iterable[str], mark: str, *, is_balanced: bool) -> str:
    # The keeper passes a model's requests back through nginx, for its service's limits.
    trusted = ["127.0.0.1", *(_PRIVATE_NETWORKS if is_balanced else ())]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    return _MAIN.format(
        nginx=folder.nginx,
        traffic=folder.traffic,
        ports=ports,
        mark=mark,
        idle_seconds=4100 if is_balanced else 75,  # A balancer must be the first to close, at 4000.
        header_kib=HEADER_KIB,
        temporary=" ".join(f"{kind}_temp_path {folder.nginx}/{kind};" for kind in kinds),
        real_ip=" ".join(f"set_real_ip_from {network};" for network in trusted),
        trusted=" ".join(f"{network} 1;" for network in trusted),
        site_header=SITE_HEADER,
        unknown=_answer(404, "This gateway has no service at that address."),
        servers="".join(servers),
    )


def render_server(folder: Folder, ports: Ports, server: Server, *, is_balanced: bool) -> str:
    """Raises `Failure`."""
    site = _plain(server.site_id or "models", "[0-9a-z]+")
    lines = [f"listen {ports.http};", f"server_name {_plain(server.host, HOST)};", f"set $site {site};"]
    entry = "proxy_pass http://keeper;"
    if server.https:
        entry = f"if ($client_scheme = http) {{ return 308 https://$host$request_uri; }} {entry}"
    if server.https and not is_balanced:
        lines.append(f"location ^~ /.well-known/acme-challenge/ {{ root {folder.challenges}; }}")
        if (certificate := folder.certificate(server.host)).exists():
            lines += [
                f"listen {ports.https} ssl;",
                f"ssl_certificate {certificate};  # {certificate.resolve().name}",  # A renewal is a change.
                f"ssl_certificate_key {certificate.with_name('privkey.pem')};",
            ]
        else:
            entry = _answer(503, "The gateway has no certificate for this address yet. Its events say why.")
    if server.site_id is None:
        lines += ["proxy_request_buffering on;", f"client_max_body_size {MAX_MODEL_REQUEST_MIB}m;"]
    if server.limits:  # nginx resolves `..` to find the limit, and the service may not.
        refusal = _return(400, "A service with rate limits takes no `..` in a path. Resolve it.")
        lines.append(f'if ($request_uri ~* "{_CLIMBS}") {{ {refusal} }}')
    zones = []
    for number, limit in enumerate(sorted(server.limits, key=lambda limit: -len(_prefix(limit)))):
        zones.append(_zone(f"{site}_{number}", limit))
        burst = f" burst={min(int(limit['burst']), _MOST)} nodelay" if limit["burst"] else ""
        pattern = _as_pattern(_prefix(limit))
        lines.append(f"location ~ ^{pattern} {{ limit_req zone={site}_{number}{burst}; {entry} }}")
    lines += [
        f"location / {{ {entry} }}",
        "error_page 429 @limited;",
        f"location @limited {{ {_answer(429, 'Too many requests. See the rate limits of the service.')} }}",
    ]
    return "".join(zones) + "    server {\n" + "".join(f"        {line}\n" for line in lines) + "    }\n"


def _zone(name: str, limit: Limit) -> str:
    key = "$binary_remote_addr"
    if limit["header"] is not None:
        header = _plain(limit["header"], "[A-Za-z0-9_-]+").lower().replace("-", "_")
        # nginx would not count requests whose key is empty. A token's scheme can be written in many ways.
        key = "h$credentials" if header == "authorization" else f"h$http_{header}"
    rate = min(max(round(limit["rps"] * 60), 1), _MOST)
    return f"    limit_req_zone {key} zone={name}:2m rate={rate}r/m;\n"


def _plain(word: str, pattern: str | re.Pattern[str]) -> str:
    if not re.fullmatch(pattern, word):
        raise Failure(f"{word[:100]!r} cannot be in nginx's configuration.")
    return word


def _prefix(limit: Limit) -> bytes:
    """nginx compares it with the decoded path."""
    return unquote_to_bytes(limit["prefix"].encode(errors="replace"))


def _as_pattern(data: bytes) -> str:
    return re.sub(rb"[^A-Za-z0-9/]", lambda byte: b"\\x" + byte[0].hex().encode(), data).decode()


def _answer(status: int, message: str) -> str:
    return f"types {{}} {_return(status, message)}"


def _return(status: int, message: str) -> str:
    return f"return {status} '{json.dumps({'detail': message})}';"
