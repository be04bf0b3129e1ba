"""A real kube-apiserver on a real etcd. A process starts one when it first needs it, and keeps it."""

import atexit
import json
import os
import re
import socket
import ssl
from contextlib import suppress
from functools import cache
from pathlib import Path
from secrets import token_hex
from signal import SIGKILL

import urllib3
import yaml

from tests.standins.clouds.kubernetes.certificates import Authority
from tests.support.services import Service
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[4]
PROGRAMS = ROOT / ".kubernetes/bin"
ACCOUNT = "system:serviceaccount:dstackd:dstackd"

_GROUPS = "apiextensions apiregistration authentication authorization discovery networking rbac.authorization"
# The first two wait for controllers that do not run here. The others only slow the start.
_ADMISSION_OFF = (
    "TaintNodesByCondition,StorageObjectInUseProtection,Priority,RuntimeClass,DefaultIngressClass,"
    "DefaultStorageClass,PersistentVolumeClaimResize,MutatingAdmissionWebhook,ValidatingAdmissionWebhook,"
    "MutatingAdmissionPolicy,ValidatingAdmissionPolicy"
)
_THRIFTY = {"GOGC": "400", "GOMAXPROCS": "1"}


@cache
def control_plane():
    assert (PROGRAMS / "kube-apiserver").exists(), "Run `make kubernetes` first."
    return _until_exit(ApiServer(_until_exit(Etcd())))


def _until_exit(service):
    atexit.register(service.__exit__)  # First, so that one which never answers is ended too.
    return service.__enter__()


@cache
def documented_manifests():
    """By kind. The backend gets the permissions that its page lists, and no others."""
    (text,) = re.findall(r"```yaml\n(apiVersion.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text)}


class Etcd(Service):
    STOP_SIGNAL = SIGKILL

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        options = {
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": "http://127.0.0.1:0",
            "unsafe-no-fsync": "true",
        }
        self._launch(_command("etcd", options), env=os.environ | _THRIFTY)

    def answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), timeout=1):
            return True


class ApiServer(Service):
    STOP_SIGNAL = SIGKILL

    def __init__(self, etcd):
        super().__init__()
        self.url, self.authority = f"https://127.0.0.1:{self.port}", Authority()
        self._etcd, self._admin_token = etcd, token_hex(16)
        pair = self.authority.issue("CN=kube-apiserver")
        (self.folder / "ca.pem").write_bytes(self.authority.certificate)
        (self.folder / "certificate.pem").write_bytes(pair.certificate)
        (self.folder / "key.pem").write_bytes(pair.key)
        (self.folder / "tokens.csv").write_text(f"{self._admin_token},admin,1,system:masters\n")
        self.serving_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.serving_tls.load_cert_chain(self.folder / "certificate.pem", self.folder / "key.pem")
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.load_verify_locations(self.folder / "ca.pem")
        self.pool = urllib3.HTTPSConnectionPool(
            "127.0.0.1", self.port, ssl_context=trust, retries=False, timeout=60
        )

    def start(self):
        groups = ",".join(f"{name}.k8s.io/v1=true" for name in _GROUPS.split())
        options = {
            "etcd-servers": self._etcd.url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/16",
            "tls-cert-file": "certificate.pem",
            "tls-private-key-file": "key.pem",
            "client-ca-file": "ca.pem",
            "token-auth-file": "tokens.csv",
            "service-account-key-file": "key.pem",
            "service-account-signing-key-file": "key.pem",
            "service-account-issuer": self.url,
            "authorization-mode": "RBAC",
            "allow-privileged": "true",
            "runtime-config": f"api/all=false,v1=true,apps/v1=true,{groups}",
            "disable-admission-plugins": _ADMISSION_OFF,
            "feature-gates": "APIServerIdentity=false",
            "enable-priority-and-fairness": "false",
            "watch-cache": "false",
        }
        self._launch(_command("kube-apiserver", options), env=os.environ | _THRIFTY)
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": "dstackd"}})
        for kind in ("ServiceAccount", "ClusterRole", "ClusterRoleBinding"):
            self.apply(documented_manifests()[kind])
        path = "/api/v1/namespaces/dstackd/serviceaccounts/dstackd/token"
        self.token = self.call("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def answers(self):
        with suppress(urllib3.exceptions.HTTPError):
            return self.request("GET", "/readyz").status == 200

    def request(self, method, path, body=None):
        """As the cluster's admin."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._admin_token}", "Content-Type": f"application/{kind}"}
        return self.pool.request(method, path, body=body and json.dumps(body), headers=headers)

    def call(self, method, path, body=None):
        """None if there is no such object."""
        response = self.request(method, path, body)
        if response.status == 404 and method != "POST":
            return None
        assert response.status < 300, response.data
        return response.json()

    def apply(self, manifest, namespace=None):
        version, metadata = manifest["apiVersion"], dict(manifest["metadata"])
        scope = ""
        if "namespace" in metadata:
            metadata["namespace"] = namespace or metadata["namespace"]
            scope = f"/namespaces/{metadata['namespace']}"
        path = f"/{'api' if version == 'v1' else 'apis'}/{version}{scope}/{manifest['kind'].lower()}s"
        return self.call("POST", path, manifest | {"metadata": metadata})

    def wait_until_allowed(self, verb, resource, namespace):
        """A binding takes a moment to reach the authorizer."""
        wanted = {"verb": verb, "resource": resource, "namespace": namespace}
        review = {"spec": {"user": ACCOUNT, "resourceAttributes": wanted}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        wait_until(lambda: self.call("POST", path, review)["status"]["allowed"])


def _command(program, options):
    return [PROGRAMS / program, *(f"--{name}={value}" for name, value in options.items())]
