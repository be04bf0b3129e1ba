from hypothesis import given
from hypothesis import strategies as st

from runs.decisions.rounds import decide_round
from runs.decisions.seats import Placed
from runs.decisions.undisputed import decide_undisputed
from tests.runs.decisions.racks import LAB, Rack


def undisputed(rack):
    return rack.ask_of(lambda queue, supplies, _: decide_undisputed(queue, supplies[LAB.project_id]))


def on(*numbers):
    return [{"name": f"a-{number}"} for number in numbers]


def three_fleets():
    """Of one host each. A big run waits for the first."""
    return Rack(3).in_fleets_of(1).hold(4).ask("big", 8, only=on(0))


def test_a_fleet_that_the_waiting_cannot_use_is_undisputed():
    assert list(undisputed(three_fleets().ask("apart", 1, only=on(1)))) == ["apart"]


def test_a_dispute_spreads_through_those_who_could_go_to_either_fleet():
    rack = (
        three_fleets().ask("either", 1, only=on(0, 1)).ask("next", 1, only=on(1)).ask("apart", 1, only=on(2))
    )
    assert list(undisputed(rack)) == ["apart"]


def test_a_service_is_left_to_the_round_with_its_fleets():
    rack = three_fleets().serve({"instances": on(1), "resources": {"gpu": 1}}).ask("beside", 1, only=on(1))
    assert undisputed(rack) == {}


@given(
    held=st.lists(st.tuples(st.integers(0, 8), st.booleans()), min_size=4, max_size=4),
    asks=st.lists(st.tuples(st.sampled_from([1, 4, 8]), st.sets(st.integers(0, 3), min_size=1, max_size=2))),
)
def test_taking_them_first_changes_no_decision(held, asks):
    rack = Rack(4).in_fleets_of(1)
    for number, (gpus, firm) in enumerate(held):
        if gpus:
            rack.hold(gpus, on=number, firm=firm, hours_left=number + 1)
    for number, (gpus, hosts) in enumerate(asks):
        rack.ask(str(number), gpus, only=on(*sorted(hosts)), hours=number % 3 + 1, priority=1)

    def in_two_steps(queue, supplies, standing):
        first = decide_undisputed(queue, supplies[LAB.project_id])
        return first | decide_round([it for it in queue if it.job_id not in first], supplies, standing)

    def outcomes(decisions):
        return {name: it.seats if isinstance(it, Placed) else it for name, it in decisions.items()}

    assert outcomes(rack.ask_of(in_two_steps)) == outcomes(rack.decide())
