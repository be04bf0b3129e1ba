from collections.abc import Collection

from dstackd.core.actions.projects import lock_project
from dstackd.core.changes import atomic_changes
from dstackd.core.encryption import encrypt
from dstackd.core.errors import NotFound, Refused
from dstackd.core.models import Project, Secret, User
from dstackd.core.names import SECRET_NAME

MAX_SECRET_BYTES = 64 * 1024


def get_secret(project: Project, name: str) -> Secret:
    secret = project.secrets.filter(name=name).first()
    if secret is None:
        raise NotFound(f"Secret '{name}' does not exist in project '{project}'.")
    return secret


def set_secret(project: Project, name: str, value: str, *, actor: User) -> Secret:
    SECRET_NAME.check("secret", name)
    if len(value.encode()) > MAX_SECRET_BYTES:
        raise Refused(f"The value of secret '{name}' is over the limit of {MAX_SECRET_BYTES} bytes.")
    with atomic_changes(actor) as changes:
        lock_project(project)  # Else the secret could outlive the project's deletion.
        secret, created = Secret.objects.update_or_create(
            project=project, name=name, defaults={"encrypted_value": encrypt(value)}
        )
        changes.record("Secret created" if created else "Secret updated", secret)
    return secret


def delete_secrets(project: Project, names: Collection[str], *, actor: User) -> None:
    with atomic_changes(actor) as changes:
        for secret in [get_secret(project, name) for name in sorted(set(names))]:
            changes.record("Secret deleted", secret)
            secret.delete()
