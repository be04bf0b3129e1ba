from fleets.models import audit, volumes
from fleets.models.allocations import Allocation, BlockClaim, OutputChunk, UsageSample
from fleets.models.blobs import Blob, BlobPiece
from fleets.models.launches import Launch, PlacementGroup
from fleets.models.machines import Fleet, FleetKind, Instance, Link

__all__ = [
    "Allocation",
    "Blob",
    "BlobPiece",
    "BlockClaim",
    "Fleet",
    "FleetKind",
    "Instance",
    "Launch",
    "Link",
    "OutputChunk",
    "PlacementGroup",
    "UsageSample",
    "audit",
    "volumes",
]
