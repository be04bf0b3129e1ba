"""The admin's site. It stands apart from `core.admin`, whose modules need it to register their pages."""

from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.urls import URLPattern, URLResolver, path
from unfold.sites import UnfoldAdminSite

# Users have no passwords, and the menu stands in for the lists of apps and the search among them.
_UNUSED_PAGES = "password_change password_change_done view_on_site app_list search autocomplete"


class ConsoleSite(UnfoldAdminSite):  # type: ignore[misc]  # The theme has no types.
    site_url = None

    def __init__(self, name: str = "admin") -> None:
        super().__init__(name)
        self._pages: list[URLPattern] = []

    def add_page(self, route: str, view: Callable[..., HttpResponseBase], name: str) -> None:
        self._pages.append(path(route, view, name=name))

    def get_urls(self) -> list[URLPattern | URLResolver]:
        left_out = {*_UNUSED_PAGES.split(), *(page.name for page in self._pages)}
        kept = [url for url in super().get_urls() if getattr(url, "name", None) not in left_out]
        return [*self._pages, *kept]

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        """No page shows it, and Django would work it out for each."""
        return []
