"""Seats that can be given before anyone looks at who holds the rest, in a project without limits."""

from collections.abc import Sequence
from uuid import UUID

from runs.decisions.candidates import Supply
from runs.decisions.placement import Board
from runs.decisions.seats import Placed, Waiting


def decide_undisputed(queue: Sequence[Waiting], supply: Supply) -> dict[UUID, Placed]:
    """On fleets with room for all who could use them. None of the others could go there, or reserve there."""
    board = Board.without_policy(supply, queue)
    # A volume or a service ties together replicas that may have no fleet in common.
    loose = (it for it in queue if not it.demand.volumes and it.demand.port is None)
    placed = {it.job_id: seats for it in loose if isinstance(seats := board.place(it), Placed)}
    samples = {it.shape: it for it in queue}
    usable = {
        shape: {it.fleet.id for it in board.candidates_of(one).fleets} for shape, one in samples.items()
    }
    rivals = {it.shape for it in queue if it.job_id not in placed}
    while rivals:
        disputed_ids = set().union(*(usable.pop(shape) for shape in rivals))
        rivals = {shape for shape, fleet_ids in usable.items() if fleet_ids & disputed_ids}
    return {it.job_id: placed[it.job_id] for it in queue if it.shape in usable}
