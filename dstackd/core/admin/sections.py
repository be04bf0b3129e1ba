"""The parts that pages are made of."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any, ClassVar, Protocol

import yaml
from django.db.models import Model
from django.urls import reverse
from django.utils.html import format_html

from dstackd.core.admin.cells import Tone
from dstackd.core.concealing import conceal


class Section(Protocol):
    """Its template gets it as `section`, inside a card that shows the title if there is one."""

    template: ClassVar[str]

    @property
    def title(self) -> str: ...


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
    rest_url: str | None = None  # Set if some rows were left out.
    if_empty: str = "None."


@dataclass(frozen=True)
class Facts:
    template: ClassVar[str] = "admin/sections/facts.html"

    values: Mapping[str, object]
    title: str = ""


@dataclass(frozen=True)
class Tile:
    label: str
    value: object
    note: object = ""
    tone: Tone | None = None


@dataclass(frozen=True)
class Tiles:
    template: ClassVar[str] = "admin/sections/tiles.html"

    tiles: Sequence[Tile]
    title: str = ""


@dataclass(frozen=True)
class Series:
    label: str
    values: Sequence[float | None]  # One for each of the chart's `along`. None is a gap.
    tone: Tone | None = None  # Without one, it gets the palette's next colour.


@dataclass(frozen=True)
class Chart:
    """Lines along times, or bars along names."""

    template: ClassVar[str] = "admin/sections/chart.html"

    title: str
    along: Sequence[datetime] | Sequence[str]
    series: Sequence[Series]
    unit: str = ""  # `$` goes before a number, any other after it.
    is_stacked: bool = False
    highest: float | None = None  # The axis reaches at least this far.

    @property
    def data(self) -> dict[str, Any]:
        return asdict(self) | {
            "along": [it if isinstance(it, str) else it.timestamp() * 1000 for it in self.along]
        }


@dataclass(frozen=True)
class Columns:
    """Sections side by side, as far as there is room."""

    template: ClassVar[str] = "admin/sections/columns.html"

    sections: Sequence[Section]
    title: str = ""


def list_url(model: type[Model]) -> str:
    return reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist")


def page_url(model: type[Model], row_id: object) -> str:
    return reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_change", args=[row_id])


def link(model: type[Model], row_id: object, text: object) -> str:
    return format_html('<a href="{}">{}</a>', page_url(model, row_id), text)


def spec_section(spec: dict[str, Any]) -> Text:
    """Takes the stored JSON, not the parsed spec, so that even a spec that broke its run can be read."""
    return Text("Spec", yaml.safe_dump(_without_unset(conceal(spec)), allow_unicode=True))


def _without_unset(value: Any) -> Any:
    if isinstance(value, dict):
        fields = {name: _without_unset(item) for name, item in value.items()}
        return {name: item for name, item in fields.items() if item not in (None, [], {})}
    return [_without_unset(item) for item in value] if isinstance(value, list) else value
