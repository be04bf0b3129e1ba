from uuid import uuid4

from django.db import models

from dstackd.core.models.base import Subject, TargetKind
from dstackd.core.models.projects import Project
from dstackd.core.models.users import User


class Event(models.Model):
    """Something that happened, written in the transaction that made it happen."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    recorded_at = models.DateTimeField()
    actor = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")  # None: the server.
    message = models.TextField()
    # Of its first target, if it is about a step. A new row has a status, and no previous one.
    status = models.CharField(max_length=16, blank=True, default="", db_default="")
    previous_status = models.CharField(max_length=16, blank=True, default="", db_default="")

    class Meta:
        indexes = [models.Index(fields=["recorded_at", "id"], name="events_by_time")]

    def __str__(self) -> str:
        return self.message


class EventTarget(models.Model):
    """Names its subject by kind and id, so that core depends on no other app and events outlive rows.

    Webhooks follow the table by its serial id, so keep the ids when it is copied.
    """

    event = models.ForeignKey(Event, models.CASCADE, related_name="targets")
    kind = models.CharField(max_length=16, choices=TargetKind)
    subject_id = models.UUIDField(db_index=True)
    name = models.CharField(max_length=200)
    parent_id = models.UUIDField(null=True, db_index=True)
    # Projects are never removed, and checking the key would lock the project's row for every event.
    project = models.ForeignKey(Project, models.DO_NOTHING, null=True, db_constraint=False, related_name="+")

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    @classmethod
    def of(cls, subject: Subject, event: Event) -> "EventTarget":
        return cls(
            event_id=event.id,
            kind=subject.KIND,
            subject_id=subject.id,
            name=subject.name,
            parent_id=subject.event_parent_id,
            project_id=subject.event_project_id,
        )
