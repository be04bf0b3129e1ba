from collections.abc import Sequence
from typing import cast

from django.db.models import F
from django.utils import timezone
from typing_extensions import TypedDict

from dstackd.core.actions.members import find_user
from dstackd.core.api.routes import ADMINS, READERS, ProjectCall, Routes
from dstackd.core.api.wire import Body
from dstackd.core.models import Allowance, User
from dstackd.core.specs.sharing import Discipline, month_of
from dstackd.usage.allowances import actions
from dstackd.usage.allowances.terms import AllowanceTerms
from dstackd.usage.spending import load_spending

routes = Routes()


class SetAllowanceBody(AllowanceTerms):
    username: str | None = None


class DeleteAllowanceBody(Body):
    username: str | None


class AllowanceReply(TypedDict):
    username: str | None
    """Null for the project's own."""
    weight: float
    max_gpus: dict[str, int]
    max_instances: int | None
    max_active_runs: int | None
    max_priority: int | None
    monthly_budget: float | None
    warn_at_percent: int
    stops_at_budget: bool
    discipline: Discipline
    """This and the next three count only in the project's own."""
    shares_fairly: bool
    may_borrow: bool
    queue_duration: int | None
    spent: float
    """In dollars, in this UTC month, as far as the ledger goes."""
    money_left: float | None


@routes.project("allowances/list", READERS)
def list_allowances(call: ProjectCall) -> list[AllowanceReply]:
    """List the project's own allowance and its users', with what each has spent this month."""
    rows = call.project.allowances.filter(user__deleted_at=None).select_related("user")
    return _present(list(rows.order_by(F("user__name").asc(nulls_first=True))))


@routes.project("allowances/set", ADMINS)
def set_allowance(call: ProjectCall, body: SetAllowanceBody) -> AllowanceReply:
    """Change the given fields of a user's allowance, or without `username` of the project's own.

    Of the project's own, only global admins set more than `queue_duration` and `shares_fairly`.
    """
    return _present([actions.set_allowance(call.access, _user(body.username), body)])[0]


@routes.project("allowances/delete", ADMINS)
def delete_allowance(call: ProjectCall, body: DeleteAllowanceBody) -> None:
    """Delete a user's allowance. With a `username` of null, a global admin deletes the project's own."""
    actions.delete_allowance(call.access, _user(body.username))


def _user(name: str | None) -> User | None:
    return None if name is None else find_user(name)


def _present(allowances: Sequence[Allowance]) -> list[AllowanceReply]:
    now = timezone.now()
    spending = load_spending(allowances, month_of(now))
    return [
        cast(
            AllowanceReply,
            {
                "username": allowance.user.name if allowance.user else None,
                **actions.terms_of(allowance),
                "spent": round(spending[allowance], 4),
                "money_left": (left := allowance.money_left(now)) and round(left, 4),
            },
        )
        for allowance in allowances
    ]
