"""All that a policy plugin imports. These names keep their meaning in every later release."""

from dstackd.core.errors import Refused
from dstackd.core.policies.interface import Policy, Proposal

__all__ = ["Policy", "Proposal", "Refused"]
