"""Several projects' accounts may be one account at the provider."""

from backends.models import Account, AccountQuerySet
from fleets.decisions.audit import Regions


def accounts_at(backend: str, provider_id: str) -> AccountQuerySet:
    return Account.objects.existing().filter(name=backend, provider_id=provider_id).order_by("id")


def regions_of_peers(account: Account) -> list[Regions]:
    peers = accounts_at(account.name, account.provider_id).exclude(id=account.id)
    return [peer.config.get("regions") for peer in peers]
