"""One Nebius tenant as this server uses it: what all parts of the backend share."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from uuid import UUID

from backends.errors import Fatal, Missing, NotAllowed
from backends.memo import Memo
from backends.nebius.api import Api
from backends.nebius.config import NebiusConfig
from backends.nebius.failures import SignedOut
from backends.nebius.names import check_labels
from backends.protocol import SERVER_TAG, TOKEN_TAG

_OUT_OF_USE = ("PURGING", "PARKING", "PARKED")

T = TypeVar("T")


class Tenant:
    """A project lies in one region, and holds whatever is made there."""

    def __init__(self, config: NebiusConfig, server_id: UUID) -> None:
        self.config = config
        self.mark = server_id.hex
        self.api = Api(config.creds)
        self.memo = Memo()

    @property
    def id(self) -> str:
        return str(next(iter(self.projects().values()))[0].metadata.parent_id)

    def labels(self, token: UUID | None, tags: Mapping[str, str]) -> dict[str, str]:
        own = {SERVER_TAG: self.mark} | ({TOKEN_TAG: token.hex} if token else {})
        labels = {**(self.config.tags or {}), **tags, **own}
        check_labels(labels)
        return labels

    def owns(self, resource: Any) -> bool:
        return bool(resource.metadata.labels.get(SERVER_TAG) == self.mark)

    def projects(self) -> dict[str, list[Any]]:
        """By region, all that this server may have used. It is never empty."""
        return self.memo.get("projects", self._find_projects)

    def project_in(self, region: str) -> str:
        """The id of the one that new machines go to."""
        projects = self.projects().get(region, [])
        if not projects:
            raise Fatal(f"The backend has no project in {region}.")
        if (chosen := _the_default(projects, "default")) is None:
            ids = ", ".join(it.metadata.id for it in projects[:10])
            raise Fatal(f"{region} has several projects, and no default one: {ids}. Name one in `projects`.")
        return str(chosen.metadata.id)

    def subnet_in(self, region: str) -> str:
        project_id = self.project_in(region)
        subnets = self.memo.get(project_id, lambda: self.api.every("Subnet", parent_id=project_id))
        if (chosen := _the_default(subnets, "default-subnet")) is None:
            raise Fatal(
                f"The project {project_id} in {region} has {len(subnets)} subnets. It needs just one, "
                "or one whose name begins with `default-subnet`. Mend that, or leave it out of `regions`."
            )
        return str(chosen.metadata.id)

    def in_each_project(self, region: str, ask: Callable[[str], T]) -> list[T]:
        """For what exists, as another project may have been the default one when that was made."""
        answers = []
        for project in self.projects().get(region, ()):
            try:
                answers.append(ask(project.metadata.id))
            except NotAllowed as error:
                if isinstance(error, SignedOut) or project.metadata.id == self.project_in(region):
                    raise
        return answers

    def _find_projects(self) -> dict[str, list[Any]]:
        named, by_region = self.config.projects, defaultdict(list)
        for project in map(self._named_project, named) if named else self._active_projects():
            by_region[project.spec.region].append(project)
        for region, projects in by_region.items():
            if named and len(projects) > 1:
                ids = " and ".join(it.metadata.id for it in projects)
                raise Fatal(f"`projects` has {ids}, which lie in {region}. Keep one for each region.")
        if not by_region:
            raise Fatal("The service account sees no project. Name them in `projects`.")
        if strays := [region for region in self.config.regions or () if region not in by_region]:
            holder = "`projects`" if named else "The tenant"
            raise Fatal(
                f"{holder} has no project in {', '.join(strays)}, only in {', '.join(sorted(by_region))}."
            )
        return {region: by_region[region] for region in self.config.regions or sorted(by_region)}

    def _named_project(self, project_id: str) -> Any:
        if not project_id.startswith("project-"):
            raise Fatal(f"`projects` has '{project_id}'. Give a project's id, which begins with `project-`.")
        try:
            return self.api.call("Project", "Get", id=project_id)
        except Missing:
            raise Fatal(f"Nebius has no project {project_id}. Fix `projects`.") from None

    def _active_projects(self) -> list[Any]:
        self.api.sign_in()
        try:
            tenants = self.api.every("Tenant")
            projects = [it for one in tenants for it in self.api.every("Project", parent_id=one.metadata.id)]
        except NotAllowed as error:
            raise NotAllowed(
                f"{error} Let it view the tenant's projects, or name them in `projects`."
            ) from None
        return [it for it in projects if it.status.project_state.name not in _OUT_OF_USE]


def _the_default(resources: list[Any], prefix: str) -> Any | None:
    named = (
        resources if len(resources) == 1 else [it for it in resources if it.metadata.name.startswith(prefix)]
    )
    return named[0] if len(named) == 1 else None
