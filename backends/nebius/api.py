"""Calls to Nebius. Services, less `Service`, and methods are named as in its protobuf files."""

import threading
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.conf import settings

from backends.errors import Fatal, Missing
from backends.nebius.config import ServiceAccountCreds
from backends.nebius.credentials import Bearer
from backends.nebius.failures import SignedOut

if TYPE_CHECKING:
    from backends.nebius.sdk import Sdk

PAGE_SIZE = 200  # The least of the services' limits.

_loading = threading.Lock()


class Api:
    def __init__(self, creds: ServiceAccountCreds) -> None:
        self._bearer = Bearer(creds)

    def sign_in(self) -> None:
        """Any call does so by itself. This tells wrong credentials from a missing role."""
        self._bearer.token(load_sdk())

    def call(self, service: str, method: str, *, key: UUID | None = None, **request: Any) -> Any:
        """A change that is repeated with its `key` gets the first one's operation, as that is by now."""
        sdk = load_sdk()
        try:
            return sdk.call(service, method, request, token=self._bearer.token(sdk), key=key)
        except SignedOut:
            self._bearer.forget()
            raise

    def get(self, service: str, method: str = "Get", **request: Any) -> Any | None:
        try:
            return self.call(service, method, **request)
        except Missing:
            return None

    def named(self, service: str, project_id: str, name: str) -> Any | None:
        return self.get(service, "GetByName", parent_id=project_id, name=name)

    def every(self, service: str, *, field: str = "items", **request: Any) -> list[Any]:
        page = self.call(service, "List", page_size=PAGE_SIZE, **request)
        items = list(getattr(page, field))
        while token := page.next_page_token:
            page = self.call(service, "List", page_size=PAGE_SIZE, page_token=token, **request)
            items += getattr(page, field)
        return items


def load_sdk() -> "Sdk":
    with _loading:
        try:
            from backends.nebius.sdk import shared_sdk
        except ImportError as error:
            raise Fatal(
                f"This server lacks Nebius's SDK ({error}). In dstackd's folder, run "
                '`pip install ".[nebius]"` for each of its processes, and restart them.'
            ) from None
        return shared_sdk(settings.NEBIUS_ENDPOINT)
