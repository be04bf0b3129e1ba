from dstackd.core.backlog import Backlog


def test_only_a_wake_up_that_came_before_the_same_work_began_is_dropped():
    backlog = Backlog()
    arrivals = [("a", 1), ("b", 2), ("a", 3), ("c", 4), ("b", 5), ("a", 10.5), ("b", 10.6), ("a", 30)]
    begun = [
        (work, received_at)
        for position, (work, received_at) in enumerate(arrivals)
        if backlog.begin(work, received_at=received_at, now=max(10 + position, received_at))
    ]
    assert begun == [("a", 1), ("b", 2), ("c", 4), ("a", 10.5), ("a", 30)]
