"""Django's settings. Importing them touches neither the disk nor the network."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import dj_database_url
from django.utils.functional import lazy

from dstackd.core.encryption import signing_key
from dstackd.environment import read_environment
from dstackd.monitoring.logs import logging_config

_environment = read_environment(os.environ)

EMBEDDED = _environment.database_url is None
DATA_DIR = _environment.data_dir
REDIS_URL = _environment.redis_url
SECRET_KEYS = _environment.secret_keys
ADMIN_TOKEN = _environment.admin_token
LOCAL_BLOCKS = _environment.local_blocks
SSH_PORT = _environment.ssh_port
SSH_ADDRESS = _environment.ssh_address
LOG_QUOTA_MIB = _environment.log_quota_mib
UPLOAD_LIMIT_MIB = _environment.upload_limit_mib
HOST_TIMEOUT = timedelta(seconds=_environment.host_timeout_seconds)
HOST_SETUP_TIMEOUT = timedelta(seconds=_environment.host_setup_seconds)
NETWORK_MODE = _environment.network_mode
DEFAULT_IMAGE = _environment.default_image
NVCC_IMAGE = _environment.nvcc_image
DOCKER_IMAGE = _environment.docker_image
METRICS_INTERVAL = timedelta(seconds=_environment.metrics_seconds)
METRICS_WINDOW = timedelta(seconds=_environment.metrics_window_seconds)
METRICS_KEPT_FOR = timedelta(days=_environment.metrics_keep_days)
MANAGERS_MANAGE_SECRETS = _environment.managers_manage_secrets
CATALOGUE_URL = _environment.catalogue_url
GCP_ENDPOINT = _environment.gcp_endpoint
NEBIUS_ENDPOINT = _environment.nebius_endpoint
RUNPOD_ENDPOINT = _environment.runpod_endpoint
VASTAI_ENDPOINT = _environment.vastai_endpoint
AUTOCREATE_FLEETS = _environment.autocreate_fleets
MAX_OFFERS_TRIED = _environment.max_offers_tried
BOOT_TIME_LIMIT = timedelta(seconds=_environment.boot_seconds)
ORPHAN_GRACE = timedelta(seconds=_environment.orphan_grace_seconds)
WAKE_TIME_LIMIT = timedelta(seconds=_environment.wake_seconds)
DRAIN_TIME_LIMIT = timedelta(seconds=_environment.drain_seconds)
ROLLOUT_TIME_LIMIT = timedelta(seconds=_environment.rollout_seconds)
CLIENT_TIMEOUT = timedelta(seconds=_environment.client_timeout_seconds)
REPLICA_TIMEOUT = timedelta(seconds=_environment.replica_timeout_seconds)
SERVICES_HOST = _environment.services_host
ACME_DIRECTORY = _environment.acme_directory
ACME_EMAIL = _environment.acme_email
OIDC_ISSUER = _environment.oidc_issuer
OIDC_CLIENT_ID = _environment.oidc_client_id
OIDC_CLIENT_SECRET = _environment.oidc_client_secret
OIDC_DOMAINS = _environment.oidc_domains
TRUSTED_PROXIES = _environment.trusted_proxies
PROMETHEUS_TOKEN = _environment.prometheus_token
SENTRY_DSN = _environment.sentry_dsn
WEBHOOK_NETWORKS = _environment.webhook_networks
PLUGINS = _environment.plugins
PLUGIN_URL = _environment.plugin_url
PLUGIN_TIME_LIMIT = timedelta(seconds=_environment.plugin_seconds)
LOGS_KEPT_FOR = timedelta(days=days) if (days := _environment.logs_keep_days) else None
EVENTS_KEPT_FOR = timedelta(days=days) if (days := _environment.events_keep_days) else None
CODE_KEPT_FOR = timedelta(days=_environment.code_keep_days)
SLOW_THREADS = _environment.slow_threads
WEB_THREADS = _environment.web_threads
WORKER_THREADS = _environment.worker_threads

SECRET_KEY = lazy(signing_key, str)()  # Lazy, because the first use may write the data folder's key.
ALLOWED_HOSTS = ["*"]  # The Host header only ever goes back to its sender, and nothing is trusted for it.
CSRF_TRUSTED_ORIGINS = list(_environment.public_origins)
SESSION_COOKIE_NAME = "dstackd_session"
CSRF_COOKIE_NAME = "dstackd_csrf"
SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = "/admin/"
_is_behind_tls = bool(CSRF_TRUSTED_ORIGINS) and all(it.startswith("https://") for it in CSRF_TRUSTED_ORIGINS)
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = _is_behind_tls
if _is_behind_tls:
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")  # Whoever forges it fools only themselves.
    SECURE_SSL_HOST = CSRF_TRUSTED_ORIGINS[0].removeprefix("https://")
    # Health checks and scrapers come by plain HTTP, and a redirect would turn a client's POST into a GET.
    SECURE_REDIRECT_EXEMPT = [r"^(?!admin/)"]
    SECURE_HSTS_SECONDS = 365 * 86400
# The default keeps messages in a cookie for the whole site, which services would get.
MESSAGE_STORAGE = "django.contrib.messages.storage.session.SessionStorage"
DATA_UPLOAD_MAX_MEMORY_SIZE = 8 * 1024 * 1024

INSTALLED_APPS = [
    "unfold.apps.BasicAppConfig",
    "dstackd.core.apps.ConsoleConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_celery_beat",
    "drf_spectacular_sidecar",  # Swagger UI's files.
    "dstackd.core.apps.CoreConfig",
    "backends",
    "fleets",
    "runs",
    "dstackd.usage",
    "dstackd.monitoring",
    "dstackd.webhooks",
    "dstackd.console",
]
MIDDLEWARE = [
    "dstackd.monitoring.middleware.time_requests",
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "dstackd.core.sign_in.check_session",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [Path(__file__).parent / "core/templates"],  # Some take the place of the theme's.
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "django.template.context_processors.request",
            ]
        },
    }
]
ROOT_URLCONF = "dstackd.urls"
STATIC_URL = "/static/"
WHITENOISE_USE_FINDERS = True  # Served from the installed packages, so there is nothing to collect.
TIME_ZONE = "UTC"
USE_I18N = False
FORMAT_MODULE_PATH = "dstackd.core.formats"
_SHADES = ("50", *map(str, range(100, 1000, 100)), "950")
_INDIGO = "#eef2ff #e0e7ff #c7d2fe #a5b4fc #818cf8 #6366f1 #4f46e5 #4338ca #3730a3 #312e81 #1e1b4b".split()  # noqa: SIM905
UNFOLD = {
    "SITE_TITLE": "dstackd",
    "SITE_HEADER": "dstackd",
    "SITE_SYMBOL": "memory",
    "SITE_URL": None,
    "SITE_FAVICONS": [{"rel": "icon", "type": "image/svg+xml", "href": f"{STATIC_URL}console/icon.svg"}],
    "COLORS": {"primary": dict(zip(_SHADES, _INDIGO, strict=True))},
    "SHOW_HISTORY": False,
    "STYLES": [f"{STATIC_URL}console/console.css"],
    "SCRIPTS": [f"{STATIC_URL}console/charts.js"],
    "SIDEBAR": {"navigation": "dstackd.console.menu.menu"},
}

AUTH_USER_MODEL = "core.User"
AUTHENTICATION_BACKENDS = ["dstackd.core.sign_in.TokenBackend"]
SILENCED_SYSTEM_CHECKS = [
    "auth.W004",  # A name is unique among undeleted users, as the backend expects.
    # HSTS for subdomains, and its preload list: those names may be other servers', such as gateways.
    "security.W005",
    "security.W021",
]
LOGIN_REDIRECT_URL = "/admin/"


def _database() -> dict[str, Any]:
    if _environment.database_url is None:
        pragmas = "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL"
        options = {"transaction_mode": "IMMEDIATE", "timeout": 30, "init_command": pragmas}
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": DATA_DIR / "dstackd.db", "OPTIONS": options}
    database = dict(dj_database_url.parse(_environment.database_url))
    # A frozen process must not keep its row locks, or it would hold up stop and abort.
    # Compiling a query takes longer than running any of ours.
    defaults = {"connect_timeout": 5, "options": "-c idle_in_transaction_session_timeout=10s -c jit=off"}
    return database | {"OPTIONS": defaults | database.get("OPTIONS", {})}  # type: ignore[operator]


DATABASES = {"default": _database() | {"CONN_MAX_AGE": None}}  # See `refresh_connection`.
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["dstackd.core.api.authentication.BearerAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAuthenticated"],
    "DEFAULT_PARSER_CLASSES": ["rest_framework.parsers.MultiPartParser"],
    "DEFAULT_RENDERER_CLASSES": ["dstackd.core.api.wire.JsonRenderer"],
    "EXCEPTION_HANDLER": "dstackd.core.api.errors.handle_exception",
}

if REDIS_URL is None:
    CELERY_BROKER_URL = "memory://localhost/"
    CELERY_BROKER_TRANSPORT = "dstackd.core.coordination.broker:Transport"
else:
    CELERY_BROKER_URL = REDIS_URL
    CELERY_BROKER_TRANSPORT_OPTIONS = {
        "global_keyprefix": "dstackd:",
        "socket_timeout": 3,
        "socket_connect_timeout": 1,
        "max_retries": 0,
        "ack_emulation": False,  # The sweeps make up for a lost message.
    }
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
CELERY_TASK_DEFAULT_QUEUE = "fast"
_SLOW_TASKS = (
    "process_machine",
    "process_placement_group",
    "process_volume",
    "process_gateway",
    "refresh_backend",
    "audit_backend",
    "prune_metrics",
    "prune_code",
    "prune_history",
    "record_usage",
    "forecast_domain",
    "process_webhook",
)
CELERY_TASK_ROUTES = {name: {"queue": "slow"} for name in _SLOW_TASKS}
CELERY_TASK_IGNORE_RESULT = True
CELERY_TASK_PUBLISH_RETRY = False
CELERY_RESULT_EXPIRES = None  # Otherwise beat schedules a clean-up of results that do not exist.
CELERY_WORKER_PREFETCH_MULTIPLIER = 0  # With a limit, a thread pool stalls until the consumer's next poll.
CELERY_WORKER_CONSUMER = "dstackd.core.coordination.consumer:Consumer"
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False
CELERY_WORKER_DISABLE_RATE_LIMITS = True
CELERY_BEAT_SCHEDULER = "django_celery_beat.schedulers:DatabaseScheduler"  # For `celery -A dstackd beat`.

LOG_FORMAT = _environment.log_format
LOGGING = logging_config(_environment.log_level, LOG_FORMAT)
