from typing import Annotated, Self

from pydantic import model_validator

from dstackd.core.specs.base import Spec
from dstackd.core.specs.unions import tagged
from fleets.specs.profile import CreationPolicy, Profile
from runs.specs.code import FileArchiveMapping, RepoData
from runs.specs.dev_environment import DevEnvironmentConfiguration
from runs.specs.replica_groups import RouterType
from runs.specs.service import ServiceConfiguration
from runs.specs.task import TaskConfiguration

RUN_TYPES = {
    "task": TaskConfiguration,
    "service": ServiceConfiguration,
    "dev-environment": DevEnvironmentConfiguration,
}

RunConfiguration = Annotated[
    TaskConfiguration | ServiceConfiguration | DevEnvironmentConfiguration, tagged("type", RUN_TYPES)
]

_DEFAULT_PROFILE = Profile.model_construct(name="default")


class RunSpec(Spec):
    """A configuration, with what the client adds to it: the code, the profile and the user's key."""

    run_name: str | None = None
    repo_id: str | None = None
    repo_data: RepoData | None = None
    repo_code_hash: str | None = None
    repo_dir: str | None = None
    file_archives: list[FileArchiveMapping] = []
    working_dir: str | None = None
    configuration_path: str | None = None
    configuration: RunConfiguration
    profile: Profile | None = None
    ssh_key_pub: str | None = None

    @property
    def merged_profile(self) -> Profile:
        """The profile under the configuration. Not cached, as `model_copy` would carry a stale one over."""
        merged = (self.profile or _DEFAULT_PROFILE).overridden_by(self.configuration)
        if merged.creation_policy is None:
            return merged.model_copy(update={"creation_policy": CreationPolicy.REUSE_OR_CREATE})
        return merged

    @model_validator(mode="after")
    def _check_retry(self) -> Self:
        groups = self.configuration.groups if isinstance(self.configuration, ServiceConfiguration) else None
        has_dynamo = any(group.router and group.router.type is RouterType.DYNAMO for group in groups or ())
        # Even `retry: false` is refused, since the client could not read such a spec.
        if has_dynamo and self.merged_profile.retry is not None:
            raise ValueError(
                "A service with a `dynamo` router cannot have `retry`, as its workers would keep the address "
                "of the old router. Remove `retry` from the configuration and the profile"
            )
        return self
