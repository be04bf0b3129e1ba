import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.matching import hardware_mismatch
from runs.decisions.candidates import Supply
from runs.decisions.placement import decide_placements
from runs.decisions.seats import NoRoom, Placed
from tests.runs.decisions.racks import fleet, host, waiting


def decide(fleets, *queue):
    """The hosts that each replica got, or why it got none."""
    decisions = decide_placements(queue, Supply(fleets)).values()
    return [
        d.why if isinstance(d, NoRoom) else " ".join(seat.host.name for seat in d.seats) for d in decisions
    ]


LAPTOP = host("local-0", blocks=4, cpus=2, memory_gb=4, disk_gb=20)
TWO = [fleet(host("a-0"), host("a-1")), fleet(host("b-0"))]
CASES = {
    "the cheapest": ([fleet(host("a-0", price=2)), fleet(host("b-0", price=1))], {}, "b-0"),
    "the fullest": ([fleet(host("a-0", blocks=4), host("a-1", blocks=4, free=1))], {}, "a-1"),
    "GPUs are spared": ([fleet(host("a-0", gpus=1), host("a-1"))], {}, "a-1"),
    "one that answers": ([fleet(host("a-0", is_silent=True), host("a-1", price=1))], {}, "a-1"),
    "a named fleet": (TWO, {"fleets": ["main/b"]}, "b-0"),
    "a named instance": (TWO, {"instances": ["a-1"]}, "a-1"),
    "an instance by host name": (TWO, {"instances": [{"hostname": "B-0.lab"}]}, "b-0"),
    "an instance by number": (TWO, {"instances": [{"fleet": "a", "instance": 1}]}, "a-1"),
    "the default minimums do not bind locally": ([fleet(LAPTOP)], {}, "local-0"),
    "local yields to any other": ([fleet(LAPTOP), fleet(host("a-0", price=9))], {}, "a-0"),
    "local takes what no other could": ([fleet(LAPTOP), fleet(host("a-0", cpus=1))], {}, "local-0"),
    "the cluster with room for all nodes": (
        [
            fleet(host("a-0"), host("a-1", free=0), is_cluster=True),
            fleet(host("b-0"), host("b-1"), is_cluster=True),
        ],
        {"nodes": 2},
        "b-0 b-1",
    ),
}
REFUSALS = {
    "no fleet": ([], {}, "The project has no fleet"),
    "no such fleet": (TWO, {"fleets": ["other/a"]}, "The project has no fleet named other/a"),
    "an empty fleet": ([fleet(name="a")], {}, "fleet a has no instance that is set up"),
    "busy": ([fleet(host("a-0", free=0))], {}, "All matching instances are busy"),
    "local yields to a busy one too": ([fleet(LAPTOP), fleet(host("a-0", free=0))], {}, "are busy"),
    "no GPU": (TWO[:1], {"resources": {"gpu": 1}}, "No instance fits: a-0 (and 1 more) has no GPU"),
    "unreachable": ([fleet(host("a-0", trouble="is unreachable"))], {}, "a-0 is unreachable"),
    "an image": ([fleet(LAPTOP)], {"container_fields": ["image"]}, "runs no containers, which `image` needs"),
    "local is for admins": ([fleet(LAPTOP)], {"admin": False}, "fleet local is only for global admins"),
    "explicit needs bind locally": ([fleet(LAPTOP)], {"resources": {"memory": "16GB.."}}, "4 GB of memory"),
    "the default minimums bind elsewhere": ([fleet(host("a-0", disk_gb=20))], {}, "20 GB of free disk"),
    "nodes need a cluster": (TWO[:1], {"nodes": 2}, "lacks `placement: cluster`"),
    "too small a cluster": ([fleet(host("a-0"), is_cluster=True)], {"nodes": 2}, "only 1 of the 2"),
    "nodes take whole hosts": (
        [fleet(host("a-0"), host("a-1", blocks=2, free=1), is_cluster=True)],
        {"nodes": 2},
        "No fleet has 2 matching instances free",
    ),
}


@pytest.mark.parametrize(("fleets", "fields", "expected"), CASES.values(), ids=CASES)
def test_a_replica_goes_to_the_best_host(fleets, fields, expected):
    assert decide(fleets, waiting(**fields)) == [expected]


@pytest.mark.parametrize(("fleets", "fields", "expected"), REFUSALS.values(), ids=REFUSALS)
def test_a_replica_without_room_is_told_why(fleets, fields, expected):
    (why,) = decide(fleets, waiting(**fields))
    assert expected in why


def test_a_replica_that_does_not_fit_holds_up_no_other():
    queue = [waiting(resources={"gpu": 8}), waiting(), waiting()]
    assert decide([fleet(host("a-0"))], *queue)[1:] == ["a-0", "All matching instances are busy"]


@given(
    hosts=st.lists(st.tuples(st.sampled_from([1, 2, 4, 8]), st.integers(0, 8)), max_size=5),
    asks=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 8)), max_size=20),
)
def test_no_block_is_given_twice_and_each_replica_gets_all_it_needs_or_nothing(hosts, asks):
    rack = [
        host(f"a-{number}", blocks=blocks, free=min(free, blocks), gpus=8)
        for number, (blocks, free) in enumerate(hosts)
    ]
    queue = [waiting(nodes=nodes, resources={"gpu": f"{gpus}.."}) for nodes, gpus in asks]

    decisions = decide_placements(queue, Supply([fleet(*rack, name="a", is_cluster=True)]))

    given_out = []
    for entry in queue:
        if isinstance(placed := decisions[entry.job_id], Placed):
            assert len({seat.host.id for seat in placed.seats}) == entry.demand.nodes
            for seat in placed.seats:
                assert set(seat.blocks) <= set(seat.host.free_blocks)
                assert hardware_mismatch(entry.demand.resources, seat.host.layout.share(seat.blocks)) is None
                given_out += [(seat.host.id, block) for block in seat.blocks]
    assert len(given_out) == len(set(given_out))
