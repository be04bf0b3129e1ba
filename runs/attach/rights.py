"""Who may attach to a job: its run's owner while a member who may run things, and the admins.

On the local fleet a job runs as the server's own user, so only global admins may.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from uuid import UUID

from django.db.models import Q

from dstackd.core.models import GlobalRole, Member, ProjectRole, User
from runs.models import Job


@dataclass(frozen=True)
class GuestList:
    names: frozenset[str]  # Of the job's own machine.
    users_by_key: dict[str, str]  # A key is its type and its base64.
    is_over: bool


def load_guest_lists(job_ids: Collection[UUID]) -> dict[UUID, GuestList]:
    """A job that was never placed, or whose run is deleted, has none."""
    jobs = Job.objects.filter(
        id__in=job_ids, allocation__isnull=False, run__deleted_at=None, project__deleted_at=None
    ).values_list(
        "id",
        "project_id",
        "run__user_id",
        "run__spec__ssh_key_pub",
        "finished_at",
        "allocation__instance__local_machine_id",
        "allocation__instance__hostname",
        "allocation__instance__internal_address",
    )
    owner_ids = {job[2] for job in jobs}
    members = Member.objects.filter(
        Q(role=ProjectRole.ADMIN) | Q(user__in=owner_ids), project__in={job[1] for job in jobs}
    ).exclude(role=ProjectRole.VIEWER)
    roles: defaultdict[UUID, dict[UUID, str]] = defaultdict(dict)
    for member in members:
        roles[member.project_id][member.user_id] = member.role
    users = _load_users({user_id for members in roles.values() for user_id in members})

    lists = {}
    for job_id, project_id, owner_id, run_keys, finished_at, local_machine_id, *names in jobs:
        admitted: dict[str, str] = {}
        for user in users:
            role, is_owner = roles[project_id].get(user.id), user.id == owner_id
            is_entitled = role == ProjectRole.ADMIN or (is_owner and role is not None)
            if user.is_global_admin or (is_entitled and local_machine_id is None):
                admitted |= dict.fromkeys(_keys_of(user, run_keys if is_owner else None), user.name)
        lists[job_id] = GuestList(
            frozenset(name.lower() for name in names), admitted, finished_at is not None
        )
    return lists


def bare_key(line: str) -> str:
    return " ".join(line.split()[:2])


def _keys_of(user: User, run_keys: str | None) -> list[str]:
    """A run usually names the key that the server made, which must stop working once it is replaced."""
    made_here = user.ssh_public_key.split()[2:]
    lines = str(run_keys or "").removeprefix("\ufeff").splitlines()
    own = [line for line in lines if line.split()[2:] != made_here]
    return [
        bare_key(line) for line in (user.ssh_public_key, *(row.key for row in user.public_keys.all()), *own)
    ]


def _load_users(member_ids: Collection[UUID]) -> list[User]:
    users = User.objects.existing().filter(
        Q(id__in=member_ids) | Q(global_role=GlobalRole.ADMIN), is_active=True
    )
    return list(users.only("name", "global_role", "ssh_public_key").prefetch_related("public_keys"))
