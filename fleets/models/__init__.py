from fleets.models import audit, gateways, volumes
from fleets.models.allocations import Allocation, BlockClaim, OutputChunk, UsageSample
from fleets.models.blobs import Blob, BlobPiece
from fleets.models.exports import Export, ImportedFleet
from fleets.models.launches import Launch, PlacementGroup
from fleets.models.machines import Fleet, FleetKind, Instance, Link, PriceChange
from fleets.models.traffic import RequestCount

__all__ = [
    "Allocation",
    "Blob",
    "BlobPiece",
    "BlockClaim",
    "Export",
    "Fleet",
    "FleetKind",
    "ImportedFleet",
    "Instance",
    "Launch",
    "Link",
    "OutputChunk",
    "PlacementGroup",
    "PriceChange",
    "RequestCount",
    "UsageSample",
    "audit",
    "gateways",
    "volumes",
]
