"""The `vastai` entry of the server's configuration."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from backends.api_keys import ApiKeyCreds
from backends.protocol import BackendConfig
from backends.types import BackendType


def _to_region(name: str) -> str:
    if not re.fullmatch(r"[a-z]{2}-\S{0,60}", region := name.strip().lower()):
        raise ValueError(f"{name[:40]!r} is not the name of a Vast.ai region. Write one such as `us-texas`")
    return region


Region = Annotated[str, AfterValidator(_to_region)]


class VastConfig(BackendConfig):
    type: Literal[BackendType.VASTAI] = BackendType.VASTAI
    # dstack writes "all regions" as an empty list.
    regions: Annotated[list[Region] | None, AfterValidator(lambda names: names or None)] = None
    creds: ApiKeyCreds
    community_cloud: bool | None = None
