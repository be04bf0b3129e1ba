import pytest


def drain(api, host):
    api.post("instances/drain", {"ids": [str(host.id)], "reason": "New driver"})


def hosts_of(web):
    return sorted(job.allocation.instance.name for job in web.jobs().filter(finished_at=None))


@pytest.fixture
def host(estate):
    return estate.add_host(blocks=4, docker=True)


def test_replicas_are_replaced_one_by_one_and_stop_only_without_requests(bare, api, estate, host):
    bare.serve(replicas=2)
    use = bare.use(1)
    estate.add_host(blocks=4, docker=True)
    drain(api, host)
    bare.work()
    bare.start()
    assert bare.state() == {0: (0, "in"), 1: (0, "in"), 2: (0, "running")}
    bare.come_up()
    assert bare.state() == {0: (0, "in"), 1: (0, "terminating"), 2: (0, "in")}
    use.delete()
    bare.work()
    assert "Instance is drained: no job is left on it" not in api.events()
    bare.come_up()
    assert (hosts_of(bare), bare.get()["status_message"]) == (["rack-1", "rack-1"], "running")
    assert api.events().count("Instance is drained: no job is left on it") == 1


@pytest.mark.parametrize("is_ready", [True, False])
def test_a_replica_without_room_stays_and_says_so_until_room_comes(bare, api, estate, host, is_ready):
    estate.add_host("other", blocks=4, docker=True, price=1)  # A service keeps to its fleet.
    bare.apply()
    bare.come_up() if is_ready else bare.start()
    (move,) = api.post("instances/preview_drain", {"ids": [str(host.id)]})
    assert (move["action"], move["has_room"]) == ("replace", False)
    drain(api, host)
    bare.work(days=2)
    assert bare.state() == {0: (0, "in" if is_ready else "running"), 1: (0, "submitted")}
    assert "replica 0 stays on a draining host, for lack of room" in bare.get()["status_message"]

    estate.add_host(docker=True)
    bare.work()
    bare.come_up()
    assert hosts_of(bare) == ["rack-1"]


def test_a_replacement_that_fails_is_tried_again_without_retry(bare, api, estate, host):
    bare.serve()
    estate.add_host(docker=True)
    drain(api, host)
    bare.work()
    for _ in range(2):
        bare.crash(1)
        assert (bare.state(), bare.get()["status"]) == ({0: (0, "in")}, "running")
        bare.work(minutes=1)
    bare.come_up()
    assert hosts_of(bare) == ["rack-1"]


def test_an_uncordon_calls_the_move_off(bare, api, host):
    bare.serve()
    drain(api, host)
    bare.work()
    assert len(bare.state()) == 2
    api.post("instances/uncordon", {"ids": [str(host.id)]})
    bare.work()
    assert (bare.state(), bare.get()["status_message"]) == ({0: (0, "in")}, "running")


def test_a_rollout_during_a_drain_replaces_each_replica_once(bare, api, estate, host):
    bare.serve()
    estate.add_host(blocks=4, docker=True)
    drain(api, host)
    bare.apply("v2")
    assert bare.state() == {0: (0, "in"), 1: (1, "provisioning")}
    bare.come_up()
    assert (bare.state(), hosts_of(bare)) == ({1: (1, "in")}, ["rack-1"])
