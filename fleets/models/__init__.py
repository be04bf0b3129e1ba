from fleets.models.allocations import Allocation, BlockClaim, OutputChunk, UsageSample
from fleets.models.machines import Fleet, FleetKind, Instance, Link

__all__ = ["Allocation", "BlockClaim", "Fleet", "FleetKind", "Instance", "Link", "OutputChunk", "UsageSample"]
