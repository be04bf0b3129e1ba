from django.db import models


class RequestCount(models.Model):
    """Requests that one proxy or gateway has admitted lately. A count of 0 says that some still wait."""

    owner_id = models.UUIDField()
    counted_at = models.DateTimeField()
    count = models.PositiveIntegerField()

    class Meta:
        indexes = [models.Index(fields=["owner_id", "counted_at"], name="requests_by_owner")]

    def __str__(self) -> str:
        return f"{self.count} requests for {self.owner_id}"
