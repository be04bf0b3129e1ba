from django.db import models


class Blob(models.Model):
    """Bytes that workloads may name, stored once. It has no owner: whoever refers to it keeps track."""

    hash = models.CharField(primary_key=True, max_length=64, help_text="SHA-256, in hex.")
    size = models.PositiveBigIntegerField()
    is_whole = models.BooleanField(default=False)
    stored_at = models.DateTimeField(help_text="The last time that anyone began to store it.")

    def __str__(self) -> str:
        return f"blob {self.hash}"


class BlobPiece(models.Model):
    blob = models.ForeignKey(Blob, models.CASCADE, related_name="pieces", db_index=False)
    offset = models.PositiveBigIntegerField()
    data = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["blob", "offset"], name="one_piece_per_offset")]

    def __str__(self) -> str:
        return f"blob {self.blob_id} from byte {self.offset}"
