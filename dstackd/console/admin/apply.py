"""Paste YAML, see the plan, apply."""

import difflib
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.crypto import salted_hmac

from dstackd.console.admin.pasting import key_files, read_pasted, with_keys
from dstackd.console.admin.plans import Fields, Plan, make_plan
from dstackd.console.admin.project_choice import project_field
from dstackd.core.admin.pages import actor_of, has_role, page, posted, render
from dstackd.core.admin.sections import Section, page_url, spec_section
from dstackd.core.errors import Forbidden, Refused
from dstackd.core.models import ProjectRole, User
from fleets.admin.keys import PrivateKeyField
from fleets.specs.fleet import FleetConfiguration
from fleets.specs.gateway import GatewayConfiguration
from runs.specs.files import AnyConfiguration

MAX_YAML_LENGTH = 1_000_000

_EXAMPLE = "type: task\nname: train\ncommands:\n  - python train.py\nresources:\n  gpu: H100:2"
_LINE_KINDS = {"+": "added", "-": "removed", "@": "skipped"}


class ApplyForm(forms.Form):
    """It grows a field for each key that the YAML names."""

    yaml = forms.CharField(
        label="YAML",
        strip=False,
        max_length=MAX_YAML_LENGTH,
        widget=forms.Textarea({"rows": 14, "spellcheck": "false", "placeholder": _EXAMPLE}),
        help_text="A task, service, dev environment, fleet, volume or gateway, as in a .dstack.yml file.",
    )

    def __init__(self, data: Any, user: User) -> None:
        super().__init__(data)
        self._user = user
        self.fields = {"project": project_field(user, ProjectRole.USER), **self.fields}

    def configuration(self) -> AnyConfiguration | None:
        """None: the form says what is missing or wrong."""
        if not self.is_valid():
            return None
        try:
            configuration = read_pasted(self.cleaned_data["yaml"])
            paths = key_files(configuration)
        except Refused as refusal:
            self.add_error("yaml", str(refusal).splitlines())
            return None
        if not isinstance(configuration, FleetConfiguration):
            return configuration
        names = {path: f"key-{hashlib.sha256(path.encode()).hexdigest()[:12]}" for path in paths}
        for path, name in names.items():
            missing = {"required": "The server reads no file for `identity_file`. Paste the key here."}
            self.fields[name] = PrivateKeyField(
                self._user, label=f"Private key {path}", error_messages=missing
            )
        self.full_clean()
        if self.errors:
            return None
        return with_keys(configuration, {path: self.cleaned_data[name] for path, name in names.items()})


@dataclass(frozen=True)
class Difference:
    template: ClassVar[str] = "admin/apply/difference.html"

    fields: Sequence[str]
    lines: Sequence[tuple[str, str]]  # Each with its kind.
    title: str = "What changes"


@page("apply/", "apply")
def apply(request: HttpRequest) -> HttpResponse:
    if not has_role(request, ProjectRole.USER):
        raise Forbidden(f"Applying takes the role '{ProjectRole.USER}' in a project.")
    user = actor_of(request)
    form = ApplyForm(posted(request), user)
    if (configuration := form.configuration()) is None:
        return render(request, "admin/apply.html", "Apply", form=form)
    project, notice = form.cleaned_data["project"], ""
    try:
        is_admin = has_role(request, ProjectRole.ADMIN, project.id)
        if isinstance(configuration, GatewayConfiguration) and not is_admin:
            raise Forbidden(f"A gateway takes the role '{ProjectRole.ADMIN}' in project '{project}'.")
        plan = make_plan(project, configuration, user)
        seal = _seal(project.id, configuration.model_dump(mode="json"), plan)
        if "apply" in request.POST and plan.obstacle is None:
            if request.POST["apply"] == seal:
                row = plan.apply()
                messages.success(request, f"{'Updated' if plan.current else 'Created'} {plan.kind} '{row}'.")
                return HttpResponseRedirect(page_url(type(row), row.id))
            notice = (
                "Nothing was applied, as the plan is no longer the one that you saw. This is the new one."
            )
    except Refused as refusal:
        return render(request, "admin/apply.html", "Apply", form=form, refusal=str(refusal))
    shown = {"plan": plan, "project": project, "seal": seal, "notice": notice, "sections": _sections(plan)}
    return render(request, "admin/apply.html", "Apply", form=form, **shown)


def _seal(project_id: object, given: Fields, plan: Plan) -> str:
    """Stands for all that the plan rests on, but offers, which promise nothing, and the policies' answers."""
    basis = [project_id, given, plan.current and plan.current.id, plan.stored, plan.addresses, plan.remark]
    # With a key, since a bare digest would let its reader try guesses at the stored `env`.
    return salted_hmac("plan", json.dumps(basis, sort_keys=True, default=str), algorithm="sha256").hexdigest()


def _sections(plan: Plan) -> list[Section]:
    spec = spec_section(plan.wanted)
    if plan.stored is None:
        return [*plan.sections, spec]
    old, new = spec_section(plan.stored).text.splitlines(), spec.text.splitlines()
    lines = list(difflib.unified_diff(old, new, lineterm=""))[2:]
    shown = [(_LINE_KINDS.get(line[0], "same"), "…" if line[0] == "@" else line) for line in lines]
    return [Difference(_changed_fields(plan.stored, plan.wanted), shown), *plan.sections]


def _changed_fields(old: Fields, new: Fields) -> list[str]:
    """Also those whose values are hidden, and so make no line differ."""
    before, after = ({**it, "configuration": None, **it.get("configuration", {})} for it in (old, new))
    return sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
