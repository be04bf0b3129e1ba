"""The admission of a parameter sweep's runs. What they have in common is checked once."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from django.db import transaction
from django.utils import timezone

from dstackd.core.errors import Refused
from dstackd.core.models import Project, User
from dstackd.core.names import RESOURCE_NAME
from dstackd.core.policies.rulings import under_policies
from dstackd.core.specs.env import Env
from runs.admission import admit_as_given, check_env, with_defaults
from runs.ceilings import check_ceilings
from runs.code import check_login
from runs.dependencies import names_needed_by
from runs.interpolation import secret_names
from runs.job_specs import JobSpec, build_job_specs
from runs.models import Upload
from runs.specs.run import RunSpec
from runs.uploads import claim_uploads
from runs.workloads import load_secrets

# Each run keeps its own copy of the spec, and a row for each upload and each run that it waits for.
MAX_SPECS_MIB = 100
MAX_LINKS = 100_000

Wire = dict[str, Any]


@dataclass(frozen=True)
class Template:
    """An admitted spec, which stands for all that differ from it only in name and environment."""

    spec: RunSpec
    wire: Wire
    job: JobSpec
    uploads: Sequence[Upload]
    after: Sequence[str]


@dataclass(frozen=True)
class Member:
    name: str
    template: Template
    spec: Wire
    given_spec: Wire | None


def admit_members(
    project: Project, name: str, spec: RunSpec, envs: Sequence[Env], user: User
) -> list[Member]:
    """It asks the policies about each run: hold no transaction."""
    admission = _Admission(project, user)
    members, size, links = [], 0, 0
    for num, env in enumerate(envs):
        given = _varied(spec, f"{name}-{num}", {**spec.configuration.env, **env})
        try:
            members.append(member := admission.admit(given))
        except Refused as error:
            error.args = (f"Run '{name[:50]}-{num}', of `envs[{num}]`: {error}",)
            raise
        size += len(json.dumps([member.spec, member.given_spec]))
        links += len(member.template.uploads) + len(member.template.after)
        if size > MAX_SPECS_MIB * 2**20:
            raise Refused(f"The runs' specs are over {MAX_SPECS_MIB} MiB in all. Submit {num} or fewer.")
        if links > MAX_LINKS:
            raise Refused(
                f"The runs have over {MAX_LINKS:,} uploads and dependencies in all. Submit {num} or fewer."
            )
    return members


class _Admission:
    def __init__(self, project: Project, user: User) -> None:
        self._project, self._user = project, user
        self._templates: dict[str | None, Template] = {}
        self._secrets: dict[str, str] = {}

    def admit(self, given: RunSpec) -> Member:
        with under_policies("run", given, self._project, self._user) as ruled:
            key = None if ruled is given else _varied(ruled, None, {}).model_dump_json()
            if key not in self._templates:
                self._templates[key] = self._admit_template(ruled)
            template, name, env = self._templates[key], ruled.run_name or "", ruled.configuration.env
            RESOURCE_NAME.check("run", name)
            self._check_env(template.job, env)
        configuration = template.wire["configuration"] | {"name": ruled.configuration.name, "env": env}
        wire = template.wire | {"run_name": name, "configuration": configuration}
        is_as_given = ruled is given or wire == with_defaults(given, self._user).model_dump(mode="json")
        return Member(name, template, wire, None if is_as_given else given.model_dump(mode="json"))

    def _admit_template(self, ruled: RunSpec) -> Template:
        if ruled.configuration.type != "task" or ruled.merged_profile.schedule:
            raise Refused("A parameter sweep needs runs that end. Use a task without a `schedule`.")
        spec = admit_as_given(ruled, self._project, self._user)
        check_ceilings(spec, self._project, self._user)
        check_login(spec, self._project, self._user)
        with transaction.atomic():  # Marked as used, they outlast the submission without a lock.
            uploads = claim_uploads(spec, self._user, now=timezone.now())
        job = build_job_specs(spec)[0]
        return Template(spec, spec.model_dump(mode="json"), job, uploads, names_needed_by(spec))

    def _check_env(self, template: JobSpec, env: Env) -> None:
        texts = {name: value for name, value in env.items() if isinstance(value, str)}
        check_env(env, template.model_copy(update={"env": texts}), self._load_secrets)

    def _load_secrets(self, texts: Iterable[str]) -> Mapping[str, str]:
        if unread := [text for text in texts if not secret_names(text) <= self._secrets.keys()]:
            self._secrets |= load_secrets(self._project.id, unread)
        return self._secrets


def _varied(spec: RunSpec, name: str | None, env: Env) -> RunSpec:
    configuration = spec.configuration.model_copy(update={"name": name, "env": env})
    return spec.model_copy(update={"run_name": name, "configuration": configuration})
