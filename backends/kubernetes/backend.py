"""Kubernetes, over its REST API. A machine is a pod, and a region is a context of the kubeconfig."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from uuid import UUID

from backends.boot import CONTAINER_USER
from backends.capabilities import Disk, DiskOrder, Volumes
from backends.errors import BackendError, Fatal
from backends.kubernetes import claims, diagnosis
from backends.kubernetes.cluster import Cluster, clusters_of
from backends.kubernetes.config import KubernetesConfig
from backends.kubernetes.inventory import list_resources
from backends.kubernetes.jump import JumpPod
from backends.kubernetes.labels import check_labels
from backends.kubernetes.listings import list_offers
from backends.kubernetes.manifests import docker_config, job_pod
from backends.kubernetes.pods import DOCKER_CONFIG, Pod
from backends.offers import PriceRow
from backends.protocol import Backend, Finding, Inventory, Machine, Order, Resource, Survey, Ticket
from backends.side_by_side import ask_each, gather


class KubernetesBackend(Backend[KubernetesConfig], Volumes):
    CONFIG = KubernetesConfig
    IN_CATALOGUE = False
    LEAST_BOOT_TIME_LIMIT = timedelta(minutes=30)  # It includes the pull of the job's image.
    HAS_LIVE_OFFERS = True
    OFFERS_FOLLOW_USE = True
    SURVEY_EVERY = timedelta(seconds=20)

    @cached_property
    def clusters(self) -> dict[str, Cluster]:
        """By region."""
        return {cluster.region: cluster for cluster in clusters_of(self.config)}

    def check(self) -> str:
        """The first context stands for the account, so that others can be added while it has machines."""
        self._check_regions()
        answers = ask_each(self.clusters, lambda it: diagnosis.check(self.clusters[it], self._jump(it)))
        answers.require_all()
        region, namespace_id = next(iter(answers.results.items()))
        return f"{namespace_id} {region}".strip()

    def diagnose(self) -> Iterator[Finding]:
        try:
            self._check_regions()
            for region, cluster in self.clusters.items():
                yield from diagnosis.diagnose(cluster, self._jump(region))
        except BackendError as error:
            yield Finding("configuration", False, str(error))

    def check_tags(self, tags: Mapping[str, str]) -> None:
        check_labels(tags)

    def survey(self, rows: Iterable[PriceRow]) -> Survey:
        return Survey(*gather(self.clusters, lambda it: list_offers(self.clusters[it])))

    def prepare(self, order: Order) -> Ticket:
        region, container = order.offer.region, order.container
        assert container is not None
        self._jump(region).provide()
        manifest = job_pod(self.ownership_name(order.token), order, self.ownership_tags(order.token))
        secrets = {DOCKER_CONFIG: docker_config(container.image, container.login)} if container.login else {}
        return Ticket(order.token, region, None, CONTAINER_USER, manifest, secrets)

    def launch(self, ticket: Ticket) -> Machine:
        return self._pod(ticket).launch()

    def find(self, ticket: Ticket) -> Machine | None:
        return self._pod(ticket).find()

    def complete(self, ticket: Ticket, machine: Machine) -> Machine:
        if machine.hostname is None and (trouble := self._jump(ticket.region).trouble()):
            raise Fatal(trouble)
        return machine

    def terminate(self, ticket: Ticket) -> Machine | None:
        return self._pod(ticket).terminate()

    def inventory(self) -> Inventory:
        return Inventory(*gather(self.clusters, lambda it: list_resources(self.clusters[it], self.server_id)))

    def remove(self, resource: Resource) -> None:
        cluster = self._cluster(resource.region)
        cluster.api.delete(cluster.path("pods", resource.id))

    def volume_region(self, name: str) -> str:
        return next((region for region in self.clusters if region.lower() == name.lower()), name)

    def volume_zones(self, region: str) -> Sequence[str]:
        return [""] if region in self.clusters else []

    def create_volume(self, order: DiskOrder) -> Disk:
        name, ownership = self.ownership_name(order.token), self.ownership_tags(order.token)
        return claims.create_claim(self._cluster(order.region), name, order, ownership)

    def find_volume(
        self, region: str, *, disk_id: str | None = None, token: UUID | None = None
    ) -> Disk | None:
        name = self.ownership_name(token) if token else disk_id
        return claims.find_claim(self._cluster(region), name) if name else None

    def delete_volume(self, disk: Disk) -> None:
        cluster = self._cluster(disk.region)
        cluster.api.delete(cluster.path(claims.CLAIMS, disk.id))

    def _check_regions(self) -> None:
        if self.config.regions != self.config.context_names:
            named = ", ".join(self.config.regions or ())
            raise Fatal(f"Each of its `contexts` is a region. Remove `regions` ({named}).")

    def _cluster(self, region: str) -> Cluster:
        if region in self.clusters:
            return self.clusters[region]
        known = ", ".join(self.config.context_names or ()) or "none, so leave `region` out"
        raise Fatal(f"The backend has no context '{region[:100]}'. Its `contexts` are: {known}.")

    def _jump(self, region: str) -> JumpPod:
        return JumpPod(self._cluster(region), self.server_id)

    def _pod(self, ticket: Ticket) -> Pod:
        return Pod(self._cluster(ticket.region), self._jump(ticket.region), ticket)
