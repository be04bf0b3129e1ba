"""What the members of a compute group come to, for an instance that follows only one machine."""

from collections.abc import Sequence
from dataclasses import replace

from backends.protocol import Machine, MachineState


def decide_group(group: Machine, members: Sequence[Machine], size: int) -> Machine:
    """It runs once every member can be reached, and is lost with the first that is."""
    for rank, member in enumerate(members):
        if member.state not in (MachineState.STARTING, MachineState.RUNNING):
            return replace(member, message=f"Node {rank}: {member.message or member.state}")
    if len(members) == size and all(it.state is MachineState.RUNNING and it.hostname for it in members):
        return replace(group, state=MachineState.RUNNING)
    message = next((it.message for it in members if it.message and not it.hostname), group.message)
    return replace(group, state=MachineState.STARTING, message=message)


def decide_member(group: Machine, members: Sequence[Machine], rank: int) -> Machine:
    """A list that is short proves nothing of a member."""
    return members[rank] if rank < len(members) else replace(group, state=MachineState.STARTING)
