"""The `runpod` entry of the server's configuration."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from backends.api_keys import ApiKeyCreds
from backends.protocol import BackendConfig
from backends.types import BackendType

ANY_COUNTRY = "COMMUNITY"  # The region of a community pod that may be placed anywhere.


def is_community(region: str) -> bool:
    """Secure regions are data centres, such as `EU-NL-1`. The others are countries, and `ANY_COUNTRY`."""
    return "-" not in region


def _to_region(name: object) -> str:
    region = "NO" if name is False else str(name).strip().upper()  # YAML reads Norway as false.
    if not re.fullmatch(rf"[A-Z]{{2}}|{ANY_COUNTRY}|[A-Z]{{2,12}}(-[A-Z0-9]{{1,12}}){{1,3}}", region):
        raise ValueError(
            f"{region[:40]!r} is not the name of a Runpod region. "
            f"Write a data centre such as `EU-NL-1`, a country such as `NL`, or `{ANY_COUNTRY}`"
        )
    return region


class RunpodConfig(BackendConfig):
    type: Literal[BackendType.RUNPOD] = BackendType.RUNPOD
    regions: list[Annotated[str, BeforeValidator(_to_region)]] | None = None
    creds: ApiKeyCreds
    community_cloud: bool | None = None

    def has_region(self, region: str) -> bool:
        """A country must be asked for by name, since only some of its machines can be told from others."""
        if is_community(region) and not self.community_cloud:
            return False
        if self.regions:
            return region in self.regions
        return region == ANY_COUNTRY or not is_community(region)

    @model_validator(mode="after")
    def _check_fields_together(self) -> Self:
        if self.regions == []:
            raise ValueError("`regions` is empty. Name a region, or remove the field")
        if self.regions and not any(map(self.has_region, self.regions)):
            raise ValueError("`regions` names no data centre. Add one, or set `community_cloud: true`")
        return self
