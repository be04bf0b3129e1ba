"""Probes through SSH."""

from tests.hosts.marks import patient
from tests.support.probed import Probed, probe
from tests.support.waiting import wait_until


@patient
def test_a_host_that_drops_its_connections_or_stands_still_fails_no_probe(server, fleet, lab, postgres):
    host = lab.host()
    fleet.start(host)
    service = Probed(fleet.api, host.home, inside="$HOME")
    service.apply(probe(timeout=10))
    service.wait_until_registered()

    def hold_a_probe():
        held = len(service.requests(ordered="hang"))
        service.order("v1", "hang")
        service.wait_for_requests(held + 1, ordered="hang")

    def let_a_probe_pass():
        [streak] = service.streaks()
        service.order("v1", "200")
        wait_until(lambda: service.streaks() > [streak])

    def is_given_up():
        question, url = "SELECT probe_results FROM runs_job WHERE id = %s", "DSTACKD_DATABASE_URL"
        [[[result]]] = postgres.query(question, [service.replica()["id"]], url=server.environment[url])
        return result["misses"] or result["failures"]

    hold_a_probe()
    host.drop_connections()
    let_a_probe_pass()

    hold_a_probe()
    host.freeze()
    wait_until(is_given_up)
    host.thaw()
    let_a_probe_pass()

    assert service.events("Replica's probe") == []


@patient
def test_a_replica_in_a_container_is_probed_on_its_own_loopback(fleet, lab):
    fleet.start(lab.host(engine=True))
    service = Probed(fleet.api, None)
    serve = "mkdir www; cd www; touch health; httpd -p 127.0.0.1:$DSTACKD_PORT; sleep 600"

    service.apply(probe("/health"), probe("/missing"), commands=[serve], image="busybox")

    wait_until(lambda: service.streaks() >= [2])
    assert service.streaks()[1] == 0
