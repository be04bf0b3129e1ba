"""What a row's page shows under its fields."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import yaml
from django.db.models import Model
from django.urls import reverse
from django.utils.html import format_html

HIDDEN = "(hidden)"

_SECRET_FIELDS = ("password", "private")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/]*(?=@)")


@dataclass(frozen=True)
class Text:
    template: ClassVar[str] = "admin/sections/text.html"

    title: str
    text: str


@dataclass(frozen=True)
class Table:
    template: ClassVar[str] = "admin/sections/table.html"

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    rest_url: str | None  # Set if some rows were left out.


Section = Text | Table


def list_url(model: type[Model]) -> str:
    return reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist")


def page_url(model: type[Model], row_id: object) -> str:
    return reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_change", args=[row_id])


def link(model: type[Model], row_id: object, text: object) -> str:
    return format_html('<a href="{}">{}</a>', page_url(model, row_id), text)


def spec_section(spec: dict[str, Any]) -> Text:
    """Takes the stored JSON, not the parsed spec, so that even a spec that broke its run can be read."""
    return Text("Spec", yaml.safe_dump(_presentable(spec), allow_unicode=True))


def _presentable(value: Any, field: str = "") -> Any:
    """Leave out what is unset, and hide whatever may be a secret."""
    match value:
        case dict() if field == "env":
            return dict.fromkeys(value, HIDDEN)
        case dict():
            fields = {name: _presentable(item, name) for name, item in value.items()}
            return {name: item for name, item in fields.items() if item not in (None, [], {})}
        case list():
            return [_presentable(item) for item in value]
        case str() if field in _SECRET_FIELDS:
            return HIDDEN
        case str() if field == "url":
            return _URL_CREDENTIALS.sub(HIDDEN, value)
    return value
