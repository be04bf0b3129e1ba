from fleets.models.allocations import Allocation, BlockClaim, OutputChunk, UsageSample
from fleets.models.blobs import Blob, BlobPiece
from fleets.models.machines import Fleet, FleetKind, Instance, Link

__all__ = [
    "Allocation",
    "Blob",
    "BlobPiece",
    "BlockClaim",
    "Fleet",
    "FleetKind",
    "Instance",
    "Link",
    "OutputChunk",
    "UsageSample",
]
