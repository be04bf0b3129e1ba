"""Calls to Compute Engine, within its rate limits. A service is named as its client is, less `Client`."""

import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

from django.conf import settings

from backends.errors import Missing
from backends.gcp.config import GcpConfig
from backends.gcp.names import name_in, region_of
from backends.pacing import RateLimit

if TYPE_CHECKING:
    from backends.gcp.sdk import Sdk

PAGE_SIZE = 500
# GCP counts each group of methods by project, region and minute. A burst and a minute's refill make up
# the default quota: 1,500 calls, or 750 heavy ones.
ORDINARY = RateLimit(burst=300, per_second=20)
HEAVY = RateLimit(burst=150, per_second=10)
_HEAVY_METHODS = {"aggregated_list", "list_usable", "wait"}
_FOR_A_LAUNCH = ("Firewalls", "Images", "Instances", "Regions", "Subnetworks", "ZoneOperations")

_loading = threading.Lock()


class Everywhere(NamedTuple):
    items: list[Any]
    unseen: dict[str, str]  # Regions that did not answer whole, and why.


class Api:
    def __init__(self, config: GcpConfig) -> None:
        self._config = config
        self._sdk: Sdk | None = None

    def call(self, service: str, method: str, *, holder: UUID | None = None, **request: Any) -> Any:
        request = {"project": self._config.project_id, **request}
        sdk = self._loaded()
        region = request.get("region") or region_of(request.get("zone", "")) or "global"
        is_heavy = method in _HEAVY_METHODS
        group = "heavy" if is_heavy else "write" if method.endswith("_unary") else method.partition("_")[0]
        key = f"gcp:{self._config.project_id}:{region}:{group}"
        (HEAVY if is_heavy else ORDINARY).wait_for_turn(key, holder=holder)
        return sdk.call(service, method, request)

    def change(self, service: str, method: str, **request: Any) -> Any:
        """Return the operation. The SDK's plain methods would poll it by themselves."""
        return self.call(service, f"{method}_unary", **request)

    def get(self, service: str, method: str = "get", **request: Any) -> Any | None:
        try:
            return self.call(service, method, **request)
        except Missing:
            return None

    def every(self, service: str, method: str = "list", **request: Any) -> list[Any]:
        return [item for page in self._pages(service, method, **request) for item in page.items]

    def everywhere(self, service: str, **request: Any) -> Everywhere:
        found = Everywhere([], {})
        for page in self._pages(service, "aggregated_list", **request):
            silent = list(page.unreachables)
            for scope, part in page.items.items():
                found.items.extend(getattr(part, service.lower()))
                if part.warning.code == "UNREACHABLE":
                    silent.append(scope)
            for place in map(name_in, silent):
                region = place if place[-1:].isdigit() else region_of(place)
                found.unseen[region] = f"GCP got no answer from {place}."
        return found

    def granted(self, project: str, permissions: Sequence[str]) -> list[str]:
        HEAVY.wait_for_turn(f"gcp:{project}:permissions")
        return self._loaded().granted(project, permissions)

    def warm_up(self) -> None:
        self._loaded().warm_up(_FOR_A_LAUNCH)

    def _pages(self, service: str, method: str, **request: Any) -> Iterator[Any]:
        """The SDK's pagers would fetch further pages out of turn."""
        page = self.call(service, method, max_results=PAGE_SIZE, **request)
        yield page
        while token := page.next_page_token:
            page = self.call(service, method, max_results=PAGE_SIZE, page_token=token, **request)
            yield page

    def _loaded(self) -> "Sdk":
        with _loading:
            if self._sdk is None:
                from backends.gcp.sdk import Sdk

                self._sdk = Sdk(self._config.creds, settings.GCP_ENDPOINT)
            return self._sdk
