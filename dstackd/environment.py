"""The DSTACKD_* variables, read and checked in one place. `docs/settings.md` describes them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from urllib.parse import urlsplit

from dstackd.core.errors import CannotStart

MAX_LOCAL_BLOCKS = 1024
MIN_SECRET_KEY_LENGTH = 32
PUBLIC_CATALOGUE = "https://dstack-gpu-pricing.s3.eu-west-1.amazonaws.com/v3"
LETS_ENCRYPT = "https://acme-v02.api.letsencrypt.org/directory"
NETWORK_MODES = ("host-when-possible", "host-for-multinode", "bridge")

_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class Environment:
    data_dir: Path
    database_url: str | None = field(repr=False)
    redis_url: str | None = field(repr=False)
    secret_keys: tuple[str, ...] = field(repr=False)
    admin_token: str | None = field(repr=False)
    local_blocks: int | None
    public_origins: tuple[str, ...]
    ssh_port: int | None
    ssh_address: tuple[str, int | None] | None
    log_quota_mib: int
    upload_limit_mib: int
    host_timeout_seconds: int
    host_setup_seconds: int
    network_mode: str
    default_image: str
    nvcc_image: str
    docker_image: str
    metrics_seconds: int
    metrics_window_seconds: int
    metrics_keep_days: int
    managers_manage_secrets: bool
    catalogue_url: str
    gcp_endpoint: str | None
    nebius_endpoint: str | None
    runpod_endpoint: str | None
    vastai_endpoint: str | None
    autocreate_fleets: bool
    max_offers_tried: int
    boot_seconds: int
    orphan_grace_seconds: int
    wake_seconds: int
    drain_seconds: int
    rollout_seconds: int
    client_timeout_seconds: int
    replica_timeout_seconds: int
    services_host: str | None
    acme_directory: str
    acme_email: str | None
    slow_threads: int
    web_threads: int
    worker_threads: int
    oidc_issuer: str | None
    oidc_client_id: str | None
    oidc_client_secret: str | None = field(repr=False)
    oidc_domains: tuple[str, ...]
    trusted_proxies: tuple[IPv4Network | IPv6Network, ...]
    prometheus_token: str | None = field(repr=False)
    sentry_dsn: str | None = field(repr=False)
    webhook_networks: tuple[IPv4Network | IPv6Network, ...]
    plugins: tuple[str, ...]
    plugin_url: str | None = field(repr=False)
    plugin_seconds: int
    logs_keep_days: int | None
    events_keep_days: int | None
    code_keep_days: int
    log_format: str
    log_level: str


def read_environment(variables: Mapping[str, str]) -> Environment:
    read = _Reader(variables)
    environment = Environment(
        data_dir=read.folder("DATA_DIR", "~/.dstackd"),
        database_url=read.url("DATABASE_URL", ("postgresql", "postgres")),
        redis_url=read.url("REDIS_URL", ("redis", "rediss")),
        secret_keys=read.items("SECRET_KEY"),
        admin_token=read.text("ADMIN_TOKEN"),
        local_blocks=read.number("LOCAL_BLOCKS", 0, MAX_LOCAL_BLOCKS),
        public_origins=tuple(origin.rstrip("/") for origin in read.items("PUBLIC_URL")),
        ssh_port=read.number("SSH_PORT", 0, 65535),
        ssh_address=read.address("SSH_ADDRESS"),
        log_quota_mib=50 if (quota := read.number("LOG_QUOTA_MIB", 0, 2**30)) is None else quota,
        upload_limit_mib=read.number("UPLOAD_LIMIT_MIB", 1, 4096) or 64,
        host_timeout_seconds=read.number("HOST_TIMEOUT_SECONDS", 6, 86400) or 120,
        host_setup_seconds=read.number("HOST_SETUP_SECONDS", 1, 86400) or 600,
        network_mode=read.choice("NETWORK_MODE", NETWORK_MODES) or NETWORK_MODES[0],
        default_image=read.text("DEFAULT_IMAGE") or "dstackai/base:0.16-base-ubuntu24.04",
        nvcc_image=read.text("NVCC_IMAGE") or "dstackai/base:0.16-devel-ubuntu24.04",
        docker_image=read.text("DOCKER_IMAGE") or "dstackai/dind",
        metrics_seconds=read.number("METRICS_SECONDS", 1, 60) or 10,
        metrics_window_seconds=read.number("METRICS_WINDOW_SECONDS", 300, 7 * 86400) or 3600,
        metrics_keep_days=read.number("METRICS_KEEP_DAYS", 1, 3650) or 7,
        managers_manage_secrets=_FLAGS[read.choice("MANAGERS_MANAGE_SECRETS", _FLAGS) or "no"],
        catalogue_url=read.text("CATALOGUE_URL") or PUBLIC_CATALOGUE,
        gcp_endpoint=read.text("GCP_ENDPOINT"),
        nebius_endpoint=read.text("NEBIUS_ENDPOINT"),
        runpod_endpoint=read.text("RUNPOD_ENDPOINT"),
        vastai_endpoint=read.text("VASTAI_ENDPOINT"),
        autocreate_fleets=_FLAGS[read.choice("AUTOCREATE_FLEETS", _FLAGS) or "no"],
        max_offers_tried=read.number("MAX_OFFERS_TRIED", 1, 1000) or 25,
        boot_seconds=read.number("BOOT_SECONDS", 1, 86400) or 600,
        orphan_grace_seconds=read.number("ORPHAN_GRACE_SECONDS", 1, 30 * 86400) or 1800,
        wake_seconds=read.number("WAKE_SECONDS", 1, 86400) or 300,
        drain_seconds=read.number("DRAIN_SECONDS", 1, 86400) or 300,
        rollout_seconds=read.number("ROLLOUT_SECONDS", 1, 7 * 86400) or 3600,
        client_timeout_seconds=read.number("CLIENT_TIMEOUT_SECONDS", 1, 86400) or 60,
        replica_timeout_seconds=read.number("REPLICA_TIMEOUT_SECONDS", 1, 86400) or 600,
        services_host=(read.text("SERVICES_HOST") or "").lower().rstrip(".") or None,
        acme_directory=read.text("ACME_DIRECTORY") or LETS_ENCRYPT,
        acme_email=read.text("ACME_EMAIL"),
        slow_threads=read.number("SLOW_THREADS", 2, 1024) or 32,
        web_threads=read.number("WEB_THREADS", 1, 256) or 8,
        worker_threads=read.number("WORKER_THREADS", 1, 256) or 4,
        oidc_issuer=read.text("OIDC_ISSUER"),
        oidc_client_id=read.text("OIDC_CLIENT_ID"),
        oidc_client_secret=read.text("OIDC_CLIENT_SECRET"),
        oidc_domains=tuple(domain.lower() for domain in read.items("OIDC_DOMAINS")),
        trusted_proxies=read.networks("TRUSTED_PROXIES"),
        prometheus_token=read.text("PROMETHEUS_TOKEN"),
        sentry_dsn=read.text("SENTRY_DSN"),
        webhook_networks=read.networks("WEBHOOK_NETWORKS"),
        plugins=read.items("PLUGINS"),
        plugin_url=read.text("PLUGIN_URL"),
        plugin_seconds=read.number("PLUGIN_SECONDS", 1, 300) or 8,
        logs_keep_days=read.number("LOGS_KEEP_DAYS", 1, 36500),
        events_keep_days=read.number("EVENTS_KEEP_DAYS", 1, 36500),
        code_keep_days=read.number("CODE_KEEP_DAYS", 1, 36500) or 1,
        log_format=read.choice("LOG_FORMAT", ("plain", "json")) or "plain",
        log_level=(read.choice("LOG_LEVEL", ("debug", "info", "warning", "error")) or "info").upper(),
    )
    _check(environment)
    return environment


def _check(environment: Environment) -> None:
    if (environment.database_url is None) != (environment.redis_url is None):
        raise CannotStart("Set both DSTACKD_DATABASE_URL and DSTACKD_REDIS_URL, or neither to run embedded.")
    if not re.fullmatch(r"/?[0-9]*", urlsplit(environment.redis_url or "").path):
        raise CannotStart("The database in DSTACKD_REDIS_URL must be a number, as in redis://host:6379/0.")
    if any(len(key) < MIN_SECRET_KEY_LENGTH for key in environment.secret_keys):
        raise CannotStart(
            f"DSTACKD_SECRET_KEY needs {MIN_SECRET_KEY_LENGTH} characters or more. "
            "`openssl rand -hex 32` makes one."
        )
    if environment.admin_token and not re.fullmatch(r"[!-~]+", environment.admin_token):
        raise CannotStart("DSTACKD_ADMIN_TOKEN travels in a header, so it must be ASCII without spaces.")
    if not all(re.fullmatch(r"https?://[^/\s]+", it) and _is_url(it) for it in environment.public_origins):
        raise CannotStart("DSTACKD_PUBLIC_URL must look like https://gpu.example.com, with no path.")
    if bool(environment.oidc_issuer) != bool(environment.oidc_client_id):
        raise CannotStart("Set both DSTACKD_OIDC_ISSUER and DSTACKD_OIDC_CLIENT_ID, or neither.")
    for name, url in ("OIDC_ISSUER", environment.oidc_issuer), ("PLUGIN_URL", environment.plugin_url):
        if url and not re.fullmatch(r"https?://\S+", url):
            raise CannotStart(f"DSTACKD_{name} must begin with https:// or http://.")
        if url and not _is_url(url):
            raise CannotStart(f"DSTACKD_{name} has no valid host and port.")
    if (host := environment.services_host) and not re.fullmatch(r"[a-z0-9_.-]+", host):
        raise CannotStart("DSTACKD_SERVICES_HOST must look like apps.example.com, with no scheme or port.")
    if host and host in (urlsplit(origin).hostname for origin in environment.public_origins):
        raise CannotStart("DSTACKD_SERVICES_HOST must be another name than that of DSTACKD_PUBLIC_URL.")


def _is_url(text: str) -> bool:
    try:
        _ = urlsplit(text).port
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class _Reader:
    variables: Mapping[str, str]

    def text(self, name: str) -> str | None:
        return self.variables.get(f"DSTACKD_{name}", "").strip() or None

    def folder(self, name: str, default: str) -> Path:
        value = self.text(name) or default
        try:
            return Path(value).expanduser().absolute()
        except RuntimeError:
            raise CannotStart(
                f"{value!r} is in no known home folder. Set DSTACKD_{name} to a full path."
            ) from None

    def items(self, name: str) -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, (self.text(name) or "").split(","))))

    def networks(self, name: str) -> tuple[IPv4Network | IPv6Network, ...]:
        try:
            return tuple(ip_network(item, strict=False) for item in self.items(name))
        except ValueError as error:
            raise CannotStart(f"DSTACKD_{name} must look like 10.0.0.0/8,127.0.0.1: {error}.") from None

    def choice(self, name: str, choices: Collection[str]) -> str | None:
        value = self.text(name)
        if value is not None and value.lower() not in choices:
            raise CannotStart(f"DSTACKD_{name} must be one of {', '.join(choices)}, not {value!r}.")
        return value and value.lower()

    def number(self, name: str, lowest: int, highest: int) -> int | None:
        value = self.text(name)
        if value is None:
            return None
        if not re.fullmatch(r"[0-9]{1,12}", value) or not lowest <= int(value) <= highest:
            raise CannotStart(f"DSTACKD_{name} must be a number from {lowest} to {highest}, not {value!r}.")
        return int(value)

    def address(self, name: str) -> tuple[str, int | None] | None:
        value = self.text(name)
        if value is None:
            return None
        match = re.fullmatch(r"(?:([A-Za-z0-9_.-]+)|\[([0-9A-Fa-f:.]+)\])(?::([1-9][0-9]{0,4}))?", value)
        if match is None or int(match[3] or 0) > 65535:
            raise CannotStart(f"DSTACKD_{name} must look like gpu.example.com or [::1]:3022, not {value!r}.")
        return match[1] or match[2], int(match[3]) if match[3] else None

    def url(self, name: str, schemes: tuple[str, ...]) -> str | None:
        value = self.text(name)
        if value is None:
            return None
        if not _is_url(value) or urlsplit(value).scheme not in schemes:
            # The value is never shown: it may hold a password.
            raise CannotStart(
                f"DSTACKD_{name} must look like {schemes[0]}://user:password@host:port/database."
            )
        return value
