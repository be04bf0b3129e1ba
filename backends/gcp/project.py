"""One GCP project as this server uses it: what all parts of the backend share."""

from collections.abc import Mapping
from typing import Any
from uuid import UUID

from backends.errors import Fatal
from backends.gcp.api import Api
from backends.gcp.config import GcpConfig
from backends.gcp.names import check_labels, name_in
from backends.memo import Memo
from backends.protocol import SERVER_TAG, TOKEN_TAG


class Project:
    def __init__(self, config: GcpConfig, server_id: UUID) -> None:
        self.config = config
        self.id = config.project_id
        self.mark = server_id.hex
        self.api = Api(config)
        self.memo = Memo()

    def labels(self, token: UUID, tags: Mapping[str, str]) -> dict[str, str]:
        labels = {**(self.config.tags or {}), **tags, SERVER_TAG: self.mark, TOKEN_TAG: token.hex}
        check_labels(labels)
        return labels

    def owns(self, resource: Any) -> bool:
        return bool(resource.labels.get(SERVER_TAG) == self.mark)

    def regions(self) -> dict[str, Any]:
        return self.memo.get("regions", lambda: {it.name: it for it in self.api.every("Regions")})

    def zones(self, region: str) -> list[str]:
        regions = self.regions()
        if region not in regions:
            raise Fatal(f"GCP has no region '{region[:80]}'. It has: {', '.join(sorted(regions))}.")
        return sorted(map(name_in, regions[region].zones))
