"""What a project's backends refuse before anything is launched."""

from collections.abc import Collection, Mapping
from uuid import UUID

from backends.calls import backend_of
from backends.errors import BackendError, Fatal
from backends.models import Account
from dstackd.core.errors import Refused


def check_tags(project_id: UUID, tags: Mapping[str, str], backends: Collection[str] | None) -> None:
    """Refuse tags that a backend of the project forbids, among `backends` if given. Calls no provider."""
    if not tags:
        return
    accounts = Account.objects.existing().filter(project_id=project_id).order_by("name")
    for account in accounts if backends is None else accounts.filter(name__in=backends):
        try:
            backend = backend_of(account)
        except Fatal:  # It launches nothing, and its survey says why.
            continue
        try:
            backend.check_tags(tags)
        except BackendError as error:
            raise Refused(
                f"The backend '{account}' cannot take these `tags`. {error} "
                "Change them, or leave it out with `backends`."
            ) from None
