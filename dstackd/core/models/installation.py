from uuid import uuid4

from django.db import models

from dstackd.core.encryption import decrypt, derive_secret, encrypt


class Installation(models.Model):
    """The one row that stands for this server, whichever processes run it."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    # Lets a process with the wrong secret key find out at start, before it stores anything with that key.
    encrypted_probe = models.TextField()
    # The digest of the admin's token as DSTACKD_ADMIN_TOKEN last set it, to be revoked when that changes.
    configured_token_digest = models.CharField(max_length=64, blank=True)
    # Of the SSH endpoint's host key, which must outlast the secret key that it first came from.
    encrypted_host_seed = models.TextField(blank=True)

    def __str__(self) -> str:
        return f"installation {self.id}"


def host_key_seed() -> bytes:
    stored = Installation.objects.values_list("encrypted_host_seed", flat=True).first()
    return bytes.fromhex(decrypt(stored)) if stored else derive_secret("SSH endpoint")


def pin_host_key() -> None:
    Installation.objects.filter(encrypted_host_seed="").update(
        encrypted_host_seed=encrypt(host_key_seed().hex())
    )
