from dstackd.core.models.base import Stateful, Subject, TargetKind
from dstackd.core.models.events import Event, EventTarget
from dstackd.core.models.installation import Installation
from dstackd.core.models.projects import Member, Project, ProjectRole, Secret
from dstackd.core.models.users import GlobalRole, PublicKey, Token, User

__all__ = [
    "Event",
    "EventTarget",
    "GlobalRole",
    "Installation",
    "Member",
    "Project",
    "ProjectRole",
    "PublicKey",
    "Secret",
    "Stateful",
    "Subject",
    "TargetKind",
    "Token",
    "User",
]
