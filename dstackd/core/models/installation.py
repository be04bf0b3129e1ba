from uuid import uuid4

from django.db import models


class Installation(models.Model):
    """The one row that stands for this server, whichever processes run it."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    # Lets a process with the wrong secret key find out at start, before it stores anything with that key.
    encrypted_probe = models.TextField()
    # The digest of the admin's token as DSTACKD_ADMIN_TOKEN last set it, to be revoked when that changes.
    configured_token_digest = models.CharField(max_length=64, blank=True)

    def __str__(self) -> str:
        return f"installation {self.id}"
