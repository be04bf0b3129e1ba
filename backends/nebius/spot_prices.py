"""Holds a preemptible machine to its offer's price. Without a pricing policy, it pays the market's."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import ROUND_CEILING, Decimal
from typing import Any

from backends.errors import BackendError, Exists, NoCapacity, Throttled
from backends.nebius.failures import raise_if_failed
from backends.nebius.tenant import Tenant
from backends.offers import PriceRow

KEPT_FOR = timedelta(hours=1)  # A launch that was prepared with a newer policy may still need it.


def price_cap(row: PriceRow) -> Decimal | None:
    """In dollars for one GPU and hour. None: its price is fixed, and it takes no policy."""
    gpus = len(row.hardware.gpus)
    if not row.spot or not gpus or row.provider_data.get("is_preemptible_flat_rate"):
        return None
    return (Decimal(f"{row.price:.6f}") / gpus).quantize(Decimal("0.001"), ROUND_CEILING)


def policy_for(tenant: Tenant, project_id: str, platform: str, cap: str) -> str:
    """The id of one that is free, and shared by all machines of that platform and price."""
    name = f"dstackd-{tenant.mark[:16]}-{platform}-{cap.replace('.', '-')}"
    if (policy := tenant.api.named("PricingPolicy", project_id, name)) is None:
        _delete_unused(tenant, project_id, platform)
        _create(tenant, project_id, name, platform, cap)
        policy = tenant.api.named("PricingPolicy", project_id, name)
    if policy is None or policy.status.state.name != "STATE_ACTIVE":
        raise Throttled(f"The pricing policy {name} is not ready yet.")
    if policy.status.scheduling_state.name == "SCHEDULING_STATE_BLOCKED":
        raise NoCapacity(f"Nebius's spot price is above the offer's ${cap} for a GPU and hour.")
    return str(policy.metadata.id)


def _create(tenant: Tenant, project_id: str, name: str, platform: str, cap: str) -> None:
    metadata = {"parent_id": project_id, "name": name, "labels": tenant.labels(None, {})}
    spec = {
        "compute_instance_spec": {"v1": {"platform": platform}},
        "pricing": {"max_price_v1": {"max_price": cap}},
    }
    with suppress(Exists):
        raise_if_failed(tenant.api.call("PricingPolicy", "Create", metadata=metadata, spec=spec))


def _delete_unused(tenant: Tenant, project_id: str, platform: str) -> None:
    """Those of earlier prices, since a tenant may have only so many."""
    for policy in tenant.api.every("PricingPolicy", parent_id=project_id):
        if tenant.owns(policy) and _is_spent(policy, platform):
            with suppress(BackendError):  # The next new price tries again.
                tenant.api.call("PricingPolicy", "Delete", id=policy.metadata.id)


def _is_spent(policy: Any, platform: str) -> bool:
    return bool(
        policy.spec.compute_instance_spec.v1.platform == platform
        and policy.status.running_vm_count == 0
        and policy.metadata.created_at < datetime.now(UTC) - KEPT_FOR
    )
