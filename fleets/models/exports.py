from uuid import uuid4

from django.db import models
from django.utils import timezone

from dstackd.core.models import Project
from fleets.models.machines import Fleet
from fleets.statuses import FleetStatus


class ExportQuerySet(models.QuerySet["Export"]):
    def existing(self) -> "ExportQuerySet":
        return self.filter(project__deleted_at=None)

    def with_members(self) -> "ExportQuerySet":
        """Then `fleets.all()` and `importers.all()` are in order, and lack those that were deleted."""
        fleets = Fleet.objects.filter(status=FleetStatus.ACTIVE).only("name").order_by("name")
        return self.select_related("project").prefetch_related(
            models.Prefetch("fleets", fleets),
            models.Prefetch("importers", Project.objects.existing().order_by("name")),
        )


class Export(models.Model):
    """Lets other projects run jobs on some of a project's SSH fleets."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    project = models.ForeignKey(Project, models.PROTECT, related_name="exports", db_index=False)
    name = models.CharField(max_length=200)
    fleets = models.ManyToManyField(Fleet, related_name="exports")
    # A global export lists nobody, so a project that is created later needs no row.
    is_global = models.BooleanField("global", default=False)
    importers = models.ManyToManyField(Project, related_name="+")
    created_at = models.DateTimeField(default=timezone.now)

    objects = ExportQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "name"], name="one_export_per_name")]

    def __str__(self) -> str:
        return self.name

    @property
    def full_name(self) -> str:
        """As its importers name it."""
        return f"{self.project}/{self.name}"


class ImportedFleet(Fleet):
    """A fleet on the admin's page for its importers."""

    class Meta:
        proxy = True
