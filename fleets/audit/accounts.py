"""Several projects' accounts may be one account at the provider."""

from backends.models import Account, AccountQuerySet
from fleets.decisions.audit import reaches


def accounts_at(backend: str, provider_id: str) -> AccountQuerySet:
    return Account.objects.existing().filter(name=backend, provider_id=provider_id).order_by("id")


def watches(account: Account, region: str) -> bool:
    return reaches(account.config.get("regions"), region)
