"""A context of the kubeconfig: one namespace of one cluster, and a region to the rest of the server."""

from dataclasses import dataclass, field
from datetime import timedelta
from urllib.parse import quote

from backends.errors import Fatal
from backends.kubernetes.api import Api
from backends.kubernetes.config import KubernetesConfig, ProxyJump
from backends.memo import Memo
from backends.protocol import Json

NODES = "/api/v1/nodes"


@dataclass(frozen=True)
class Cluster:
    region: str
    api: Api
    namespace: str
    proxy_jump: ProxyJump
    memo: Memo = field(default_factory=lambda: Memo(timedelta(seconds=10)))

    def path(self, resource: str, name: str = "") -> str:
        """Of a collection in the namespace, or of one object in it."""
        group = "/apis/apps/v1" if resource == "deployments" else "/api/v1"
        collection = f"{group}/namespaces/{quote(self.namespace, safe='')}/{resource}"
        return f"{collection}/{quote(name, safe='')}" if name else collection

    def read_namespace(self) -> Json:
        if found := self.api.get(f"/api/v1/namespaces/{quote(self.namespace, safe='')}"):
            return found
        raise Fatal(f"There is no namespace '{self.namespace}' in {self.api.title}. Create it first.")


def clusters_of(config: KubernetesConfig) -> list[Cluster]:
    if not (contexts := config.read_contexts()):
        raise Fatal("Only the server's configuration file may name a file. Give `kubeconfig.data` instead.")
    if not config.contexts:
        return [
            Cluster("", Api(contexts[0]), config.namespace or "default", config.proxy_jump or ProxyJump())
        ]
    return [
        Cluster(context.name, Api(context), context.namespace, entry.proxy_jump or ProxyJump())
        for context, entry in zip(contexts, config.contexts, strict=True)
    ]


def condition(of: Json, kind: str, status: str = "True") -> Json | None:
    """That of a node, a pod or a deployment, if it has this status."""
    conditions = of.get("status", {}).get("conditions", ())
    return next((it for it in conditions if (it["type"], it["status"]) == (kind, status)), None)
