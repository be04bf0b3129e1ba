from dataclasses import replace
from uuid import uuid4

from backends.market import Market, Shelf, Stall, Wish
from backends.offers import Availability, Feature
from backends.protocol import Container, Loss, MachineState, Order
from backends.resources import ResourcesSpec
from tests.backends.support import IMAGE, KEY, end, make_backend
from tests.standins.clouds.kubernetes.nodes import NVIDIA, TYPE_LABEL


def offers(backend):
    """In the first region."""
    return [it for it in backend.survey([]).listings if it.offer.region == "east"]


def size(listing):
    hardware = listing.offer.hardware
    gpus = [gpu.name for gpu in hardware.gpus]
    return hardware.arch, hardware.cpus, hardware.memory_mib // 1024, listing.disk_range_gb[1], gpus


def search(listings, **resources):
    wanted = ResourcesSpec.model_validate(resources)
    market = Market([Stall(uuid4(), "kubernetes", Shelf(listings))])
    return market.search(Wish([], [wanted.disk.size], resources=[wanted]))


def start(backend, match):
    order = Order(uuid4(), "job", match.offer, KEY, details=match.listing.details, container=Container(IMAGE))
    backend.launch(ticket := backend.prepare(order))
    return ticket


def test_each_usable_node_offers_what_its_pods_leave(cloud, backend, east):
    def occupy(node, phase="Running", metadata=None, **requests):
        container = {"name": "x", "image": "x", "resources": {"limits": requests}}
        metadata = {"generateName": "other-", **(metadata or {})}
        pod = east.call(
            "POST", "pods", {"metadata": metadata, "spec": {"nodeName": node, "containers": [container]}}
        )
        east.report(pod["metadata"]["name"], phase=phase)

    east.remove_nodes()
    east.add_node(cloud.SMALL, unschedulable=True)
    east.add_node(cloud.SMALL, is_ready=False)
    east.add_node(cloud.SMALL, taints=[{"key": "team", "effect": "NoExecute"}])
    east.add_node(cloud.SMALL, labels={"kubernetes.io/os": "windows"})
    arm = {"kubernetes.io/arch": "arm64", TYPE_LABEL: "k3s"}
    east.add_node(cloud.SMALL, labels=arm, taints=[{"key": "team", "effect": "PreferNoSchedule"}])
    amd = {TYPE_LABEL: None, "amd.com/gpu.device-id": "74a1"}
    east.add_node(cloud.SMALL, labels=amd, allocatable={"amd.com/gpu": "2"})
    occupy(east.add_node(cloud.GPU, allocatable={"pods": "1"}))
    big = east.add_node(cloud.BIG)
    daemon = {"ownerReferences": [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "logs", "uid": "1"}]}
    occupy(big, metadata=daemon, cpu="1500m")
    occupy(big, cpu="10", memory="1000Gi", **{NVIDIA: "3", "ephemeral-storage": "1Ti"})
    occupy(big, "Succeeded", cpu="100")

    cloud.page_size = 3
    found = {
        (it.offer.instance_type, it.availability is Availability.AVAILABLE): size(it)
        for it in offers(backend)
    }
    assert found == {
        ("arm64", True): ("arm", 32, 128, 4096, []),
        ("amd64-MI300X-192GB", True): ("x86", 32, 128, 4096, ["MI300X"] * 2),
        (cloud.GPU, False): ("x86", 8, 32, 4096, ["L4"]),
        (cloud.BIG, True): ("x86", 180, 1000, 3072, ["H100"] * 5),
        (cloud.BIG, False): ("x86", 190, 2000, 4096, ["H100"] * 8),
    }


def test_jobs_that_chose_one_offer_spread_until_the_nodes_are_full(cloud, backend):
    listings = offers(backend)
    assert next(iter(search(listings[::-1]))).offer.instance_type == cloud.SMALL
    match = next(it for it in search(listings, gpu=8) if it.offer.instance_type == cloud.BIG)
    tickets = [start(backend, match) for _ in range(3)]
    first, second, third = map(backend.find, tickets)
    assert (first.state, second.state) == (MachineState.RUNNING, MachineState.RUNNING)
    assert len({cloud.pod(vm)["spec"]["nodeName"] for vm in cloud.vms[:2]}) == 2
    assert (first.jump, first.internal_address != second.internal_address) == (second.jump, True)
    assert (third.loss, "2 Insufficient nvidia.com/gpu" in third.message) == (Loss.NO_CAPACITY, True)

    def whole_nodes():
        return [it.availability for it in offers(backend) if len(it.offer.hardware.gpus) == 8]

    assert whole_nodes() == [Availability.NOT_AVAILABLE]
    end(backend, cloud, tickets[0])
    assert whole_nodes() == [Availability.AVAILABLE]


def test_a_context_that_fails_is_unseen_and_a_guarded_namespace_lacks_features(cloud, backend, east):
    guard = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}}
    cloud.plane.call("PATCH", f"/api/v1/namespaces/{east.namespace}", guard)
    assert {it.traits.lacks for it in offers(backend)} == {(Feature.PRIVILEGED, Feature.INSTANCE_VOLUMES)}
    assert backend.find(start(backend, next(iter(search(offers(backend)))))).state is MachineState.RUNNING

    broken = make_backend(cloud)
    broken.clusters["west"] = replace(broken.clusters["west"], namespace="kube-system")
    for answer in (broken.survey([]), broken.inventory()):
        assert list(answer.unseen) == ["west"]
        assert "cannot" in answer.unseen["west"]
    assert offers(broken)
