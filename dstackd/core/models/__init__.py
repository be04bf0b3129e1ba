from dstackd.core.models.allowances import Allowance, Consumption
from dstackd.core.models.base import Stateful, Subject, TargetKind
from dstackd.core.models.events import Event, EventTarget
from dstackd.core.models.installation import Installation
from dstackd.core.models.projects import Member, Project, ProjectRole, Secret
from dstackd.core.models.sign_ins import Identity, SignInAttempt
from dstackd.core.models.users import GlobalRole, PublicKey, Token, User

__all__ = [
    "Allowance",
    "Consumption",
    "Event",
    "EventTarget",
    "GlobalRole",
    "Identity",
    "Installation",
    "Member",
    "Project",
    "ProjectRole",
    "PublicKey",
    "Secret",
    "SignInAttempt",
    "Stateful",
    "Subject",
    "TargetKind",
    "Token",
    "User",
]
