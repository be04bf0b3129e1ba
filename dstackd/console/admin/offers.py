"""A project's offers, with the filters of `dstack offer`."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from pydantic import ValidationError

from backends.wire import DEFAULT_MAX_OFFERS
from dstackd.console.admin.offer_tables import availability_badge, offer_sections, problem_sections
from dstackd.console.admin.project_choice import project_field
from dstackd.core.admin.pages import actor_of, page, render
from dstackd.core.admin.sections import Section, Table
from dstackd.core.errors import Refused
from dstackd.core.models import ProjectRole, User
from dstackd.core.specs.problems import describe_problems
from fleets.admin.hardware import gigabytes, hourly
from runs.offer_groups import USABLE, GpuModel, Item, group_by_gpu
from runs.planning import plan_run
from runs.specs.run import RunSpec

MAX_SHOWN = 500

_UNCONSTRAINED = {"cpu": "1..", "memory": "0..", "disk": None}
_RESOURCES = ("gpu", "cpu", "memory", "disk")
_LISTS = ("backends", "regions", "instance_types", "fleets")
_GROUPINGS = {
    "": "Nothing",
    "gpu": "GPU",
    "gpu,count": "GPU and count",
    "gpu,backend": "GPU and backend",
    "gpu,backend,region": "GPU, backend and region",
    "gpu,backend,region,count": "GPU, backend, region and count",
}


def _text(example: str, label: str | None = None) -> forms.CharField:
    widget = forms.TextInput({"placeholder": example})
    return forms.CharField(label=label, required=False, max_length=500, widget=widget)


def _choice(choices: dict[str, str], label: str) -> forms.ChoiceField:
    return forms.ChoiceField(label=label, required=False, choices=choices)


class OffersForm(forms.Form):
    """Its filters have the names of a configuration's fields."""

    gpu = _text("H100,A100:40GB..:1..8", "GPU")
    cpu = _text("8..", "CPU")
    memory = _text("64GB..")
    disk = _text("200GB..")
    max_price = _text("4.50")
    spot_policy = _choice({"": "Either", "spot": "Spot", "on-demand": "On demand"}, "Spot")
    backends = _text("aws, gcp")
    regions = _text("us-east-1")
    instance_types = _text("p5.48xlarge")
    fleets = _text("rack")
    creation_policy = _choice({"": "Any", "reuse": "Only existing"}, "Instances")
    group_by = _choice(_GROUPINGS, "Group by")
    limit = forms.IntegerField(
        label="Rows",
        required=False,
        min_value=1,
        max_value=MAX_SHOWN,
        widget=forms.NumberInput({"placeholder": DEFAULT_MAX_OFFERS}),
    )

    def __init__(self, query: dict[str, Any], user: User) -> None:
        project = project_field(user, ProjectRole.VIEWER)
        first = project.queryset.values_list("name", flat=True).first()  # type: ignore[union-attr]
        super().__init__({"project": first} | query)
        self.fields = {"project": project, **self.fields}

    def clean(self) -> dict[str, Any]:
        given = {name: value for name, value in self.cleaned_data.items() if value}
        configuration = {
            "type": "task",
            "commands": [":"],
            "resources": _UNCONSTRAINED | {name: given[name] for name in _RESOURCES if name in given},
            "spot_policy": given.get("spot_policy", "auto"),
            **{name: given.get(name) for name in ("max_price", "creation_policy")},
            **{name: given[name].replace(",", " ").split() or None for name in _LISTS if name in given},
        }
        try:
            return self.cleaned_data | {"spec": RunSpec.model_validate({"configuration": configuration})}
        except ValidationError as error:
            for problem in describe_problems(error):
                self.add_error(next((it for it in problem["loc"] if it in self.fields), None), problem["msg"])
            return self.cleaned_data


@page("offers/", "offers")
def offers(request: HttpRequest) -> HttpResponse:
    user = actor_of(request)
    form, sections = OffersForm(request.GET.dict(), user), []
    if form.is_valid():
        try:
            sections = _sections(form.cleaned_data, user)
        except Refused as refusal:
            form.add_error(None, str(refusal))
    return render(request, "admin/offers.html", "Offers", form=form, sections=sections)


def _sections(query: dict[str, Any], user: User) -> list[Section]:
    (part,) = plan_run(query["project"], query["spec"], user, offers_only=True).parts
    most = query["limit"] or DEFAULT_MAX_OFFERS
    if not query["group_by"] or not part.offers:
        return offer_sections("Offers", part.offers, part.why_no_offers, part.backend_problems, most)
    groups = group_by_gpu(part.offers, query["group_by"].split(","))
    groups.sort(key=lambda group: min(item.unit_price for item in group[1]))
    title = "Offers by GPU" + (f": the first {most} of {len(groups):,}" if len(groups) > most else "")
    headers = (
        "GPU",
        "memory",
        "count",
        "backends",
        "regions",
        "spot",
        "a GPU an hour",
        "offers",
        "availability",
    )
    table = Table(title, headers, [_cells(*group) for group in groups[:most]], if_empty="No offer has a GPU.")
    return [*problem_sections(part.backend_problems), table]


def _cells(gpu: GpuModel, group: Sequence[Item]) -> Sequence[object]:
    prices, counts = [each.unit_price for each in group], [each.amount for each in group]
    regions = {each.offer.region for each in group}
    usable = (each.availability for each in group if each.availability in USABLE)
    return (
        gpu.name,
        gigabytes(gpu.memory_mib),
        _span(min(counts), max(counts)),
        ", ".join(sorted({each.offer.backend for each in group})),
        ", ".join(sorted(regions)) if len(regions) <= 2 else f"{len(regions)} regions",
        ", ".join(sorted({"spot" if each.offer.spot else "on demand" for each in group})),
        _span(hourly(min(prices)), hourly(max(prices))),
        len(group),
        availability_badge(next(usable, group[0].availability)),
    )


def _span(least: object, most: object) -> str:
    return f"{least}" if least == most else f"{least} to {most}"
