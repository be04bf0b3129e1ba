"""What every server has: its installation row, the user `admin` with a token, and the project `main`."""

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, transaction

from dstackd.core import private_files
from dstackd.core.actions import projects, users
from dstackd.core.actions.tokens import generate_token
from dstackd.core.encryption import encrypt, existing_keys, key_file, key_of
from dstackd.core.errors import CannotStart
from dstackd.core.models import GlobalRole, Installation, Project, Token, User

ADMIN_NAME = "admin"
MAIN_PROJECT_NAME = "main"
TOKEN_FILE = "admin-token"


def ensure_installation() -> Installation:
    installation = Installation.objects.first() or Installation.objects.create(
        encrypted_probe=encrypt("dstackd")
    )
    _require_key_of(installation.encrypted_probe)
    return installation


def check_key(alias: str = DEFAULT_DB_ALIAS) -> None:
    """It writes nothing, and works on an earlier release's database."""
    for probe in Installation.objects.using(alias).values_list("encrypted_probe", flat=True):
        _require_key_of(probe)


def key_source() -> str:
    return "DSTACKD_SECRET_KEY" if settings.SECRET_KEYS else str(key_file())


def _require_key_of(probe: str) -> None:
    if key_of(probe, existing_keys()) is None:
        source = "DSTACKD_SECRET_KEY" if settings.SECRET_KEYS else f"The key in {key_file()}"
        missing = "" if existing_keys() else " That file is missing or empty."
        raise CannotStart(
            f"{source} is not the one that this database was encrypted with.{missing} "
            "Give every process the first one's key, as DSTACKD_SECRET_KEY."
        )


def ensure_admin() -> User:
    admin = User.objects.existing().filter(name=ADMIN_NAME).first()
    return admin or users.create_user(ADMIN_NAME, global_role=GlobalRole.ADMIN, actor=None)


def ensure_main_project(admin: User) -> Project:
    project = Project.objects.existing().filter(name=MAIN_PROJECT_NAME).first()
    return project or projects.create_project(MAIN_PROJECT_NAME, owner=admin, actor=None)


def ensure_admin_token(installation: Installation, admin: User, *, must_know: bool) -> str | None:
    """Return the admin's token. Without `must_know`, none is made for an admin who has one elsewhere."""
    if settings.ADMIN_TOKEN is not None:
        _set_configured_token(installation, admin, settings.ADMIN_TOKEN)
        return str(settings.ADMIN_TOKEN)
    path = settings.DATA_DIR / TOKEN_FILE
    kept = path.read_text(encoding="utf-8-sig", errors="replace").strip() if path.exists() else ""
    if admin.tokens.filter(digest=Token.digest_of(kept)).exists():
        return kept
    if admin.tokens.exists() and not must_know:
        return None
    token = generate_token()
    private_files.replace(path, f"{token}\n".encode())  # First, so that no token is ever valid and unknown.
    return users.add_token(admin, token, actor=None)


@transaction.atomic
def _set_configured_token(installation: Installation, admin: User, token: str) -> None:
    digest = Token.digest_of(token)
    if installation.configured_token_digest != digest:
        if admin.tokens.filter(digest=installation.configured_token_digest).delete()[0]:
            users.end_sessions(admin)
        installation.configured_token_digest = digest
        installation.save(update_fields=["configured_token_digest"])
    holder = User.objects.filter(tokens__digest=digest).first()
    if holder is None:
        users.add_token(admin, token, actor=None)
    elif holder != admin:
        raise CannotStart(f"DSTACKD_ADMIN_TOKEN is a token of the user '{holder}'. Choose another.")
