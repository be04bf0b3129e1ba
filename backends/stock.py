"""The offers of each account, as last surveyed. Reading them calls no provider."""

from uuid import UUID

from backends.market import Stall


def load_stalls(project_id: UUID) -> list[Stall]:
    raise NotImplementedError
