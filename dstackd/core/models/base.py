from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, Self
from uuid import UUID, uuid4

from django.db import models
from django.db.models.base import ModelState


class TargetKind(models.TextChoices):
    PROJECT = "project"
    USER = "user"
    SECRET = "secret"
    BACKEND = "backend"
    VOLUME = "volume"
    GATEWAY = "gateway"
    FLEET = "fleet"
    INSTANCE = "instance"
    RUN = "run"
    JOB = "job"


class Subject(models.Model):
    """Something that events can be about."""

    KIND: ClassVar[TargetKind]

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    name = models.CharField(max_length=200)

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return self.name

    @classmethod
    def from_db(cls, db: str | None, field_names: Collection[str], values: Collection[Any]) -> Self:
        """Several times as fast as Django's, which sets each field by itself and sends `post_init`."""
        row = cls.__new__(cls)
        row._state = ModelState()
        row._state.adding, row._state.db = False, db
        row.__dict__.update(zip(field_names, values, strict=True))
        return row

    @property
    def event_project_id(self) -> UUID | None:
        """The project whose members may see its events."""
        return getattr(self, "project_id", None)

    @property
    def event_parent_id(self) -> UUID | None:
        """What it is a part of: a job's run, an instance's fleet."""
        return None


class Stateful(Subject):
    """A row with a status. Once stored, it changes only through `Changes`, which checks its version."""

    STEPS: ClassVar[Mapping[str, Collection[str]]]

    version = models.PositiveIntegerField(default=0, editable=False)
    if TYPE_CHECKING:
        status: Any  # Each model declares its own, with its own choices.

    class Meta:
        abstract = True

    def save(self, *args: Any, **kwargs: Any) -> None:
        if not self._state.adding:
            raise TypeError(f"A stored {self._meta.model_name} changes only through `atomic_changes`.")
        super().save(*args, **kwargs)


def choices_of(values: Iterable[StrEnum]) -> list[tuple[str, str]]:
    """A field's choices, from an enum that decisions share and that therefore knows nothing of Django."""
    return [(value.value, value.value) for value in values]
