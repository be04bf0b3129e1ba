from collections.abc import Collection

from django.db.models.functions import Lower
from django.utils import timezone

from backends.models import Account
from dstackd.core.actions.projects import lock_project
from dstackd.core.changes import atomic_changes
from dstackd.core.errors import AlreadyExists, Refused
from dstackd.core.models import Project, User
from dstackd.core.names import generate_name
from dstackd.core.nudges import Task
from dstackd.core.policies.rulings import under_policies
from dstackd.core.text import quoted
from fleets.lookups import find_named
from fleets.models.volumes import Attachment, Mounting, Volume
from fleets.specs.volume import RegionalVolumeConfiguration, VolumeConfiguration, VolumeSpec
from fleets.volumes.admission import admit_volume
from fleets.volumes.deletion import begin_deletion


def plan_volume(project: Project, wanted: VolumeConfiguration, user: User) -> RegionalVolumeConfiguration:
    """What creating would store. It asks the policies: hold no transaction."""
    with under_policies("volume", VolumeSpec(configuration=wanted), project, user) as ruled:
        account = project.accounts.existing().filter(name=ruled.configuration.backend).first()
        return admit_volume(ruled.configuration, account, project).configuration


def create_volume(project: Project, given: VolumeConfiguration, *, actor: User) -> Volume:
    """Record the volume. Its disk is made, or looked up, afterwards."""
    wanted = plan_volume(project, given, actor)
    with atomic_changes(actor) as changes:
        lock_project(project)
        # Locked, so that the backend cannot be deleted or lose the region meanwhile.
        accounts = project.accounts.existing().filter(name=wanted.backend).select_for_update(no_key=True)
        admitted = admit_volume(wanted, accounts.first(), project)
        configuration = admitted.configuration
        volumes = project.volumes.existing()
        name = configuration.name or generate_name(volumes)
        if taken := volumes.filter(name=name).first():
            way_out = "Wait until it is deleted" if taken.is_deleting else "Delete it first"
            raise AlreadyExists(f"Volume '{name}' exists already. {way_out}, or use another name.")
        volume = Volume(
            project=project,
            account=admitted.account,
            user=actor,
            name=name,
            spec=configuration.model_copy(update={"name": name}).model_dump(mode="json"),
            given_spec=None if wanted == given else given.model_dump(mode="json") | {"name": name},
            is_external=configuration.volume_id is not None,
            is_for_containers=admitted.is_for_containers,
            region=admitted.region,
            due_at=timezone.now(),
        )
        changes.record("Volume created", changes.create(volume))
        changes.nudge(Task.PROCESS_VOLUME, volume.id)
        return volume


def delete_volumes(project: Project, names: Collection[str], *, actor: User) -> None:
    """Delete all of them or none, without waiting for the provider."""
    with atomic_changes(actor) as changes:
        volumes = find_named(project.volumes.existing().locked(), project, names)
        uses: list[Attachment | Mounting] = [
            *Attachment.objects.filter(volume__in=volumes).select_related("volume", "instance"),
            *Mounting.objects.filter(volume__in=volumes).select_related("volume", "instance"),
        ]
        for used in uses:
            raise Refused(
                f"Volume '{used.volume}' is in use on instance '{used.instance}'. "
                "Stop the runs that use it, and wait until it is detached."
            )
        for volume in volumes:
            if not volume.is_deleting:
                begin_deletion(changes, volume, "Volume marked for deletion", now=timezone.now())


def refuse_while_it_has_volumes(account: Account, kept_regions: Collection[str] | None, **_: object) -> None:
    """Before a backend loses regions or, with None, is deleted."""
    kept = [region.lower() for region in kept_regions or ()]
    volumes = account.volumes.existing().annotate(lower_region=Lower("region"))
    stranded = volumes.exclude(lower_region__in=kept).order_by("name")
    if names := stranded.values_list("name", flat=True):
        where = "" if kept_regions is None else " in regions that it would lose"
        raise Refused(f"Backend '{account}' still has the volumes {quoted(names)}{where}. Delete them first.")


def refuse_while_project_has_volumes(project: Project, **_: object) -> None:
    if names := project.volumes.existing().order_by("name").values_list("name", flat=True):
        raise Refused(f"Project '{project}' still has the volumes {quoted(names)}. Delete them first.")
