"""Kubeconfigs, permissions, and who may save and see them."""

import base64
import json
import subprocess
from uuid import uuid4

import pytest
import yaml

from backends.configs import HIDDEN, parse_config, without_secrets
from backends.errors import Fatal, NotAllowed
from backends.kubernetes.backend import KubernetesBackend
from backends.kubernetes.diagnosis import IN_CLUSTER, IN_NAMESPACE
from backends.models import Account
from backends.stock import load_stalls
from dstackd.core.errors import Refused
from dstackd.core.models import ProjectRole
from tests.backends.support import make_backend
from tests.standins.clouds.base import Response
from tests.standins.clouds.kubernetes.certificates import SERVER_NAME, Authority
from tests.standins.clouds.kubernetes.control_plane import ACCOUNT, documented_manifests
from tests.support.clients import CLIENT_VERSIONS, client_python
from tests.support.clouds import connect, new_cloud
from tests.support.waiting import wait_until

PLUGIN = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "/bin/false"}
# As each client reads the replies of `backends/config_info` and `projects/get`.
READ_REPLIES = """
import json, sys
from dstack._internal.core.backends.kubernetes import models
kinds = models.KubernetesBackendConfigWithCreds, models.KubernetesBackendConfig
for model, reply in zip(kinds, json.load(sys.stdin)):
    print((getattr(model, "model_validate", None) or model.parse_obj)(reply).type)
"""


@pytest.fixture(scope="module")
def cloud():
    """Shared by the tests that change nothing in it."""
    with new_cloud("kubernetes") as cloud:
        yield cloud


def encoded(content):
    return base64.b64encode(content).decode()


def entry(user=None, cluster=None, **fields):
    """Of a cluster that is never called."""
    kubeconfig = {
        "current-context": "lab",
        "contexts": [
            {"name": "lab", "context": {"cluster": "lab", "user": "me"}},
            {"name": "stale", "context": {}},
        ],
        "clusters": [{"name": "lab", "cluster": {"server": "https://127.0.0.1:1", **(cluster or {})}}],
        "users": [{"name": "me", "user": {"token": "s3cret", **(user or {})}}],
    }
    return {"type": "kubernetes", "kubeconfig": {"data": yaml.safe_dump(kubeconfig)}, **fields}


def test_a_bad_entry_names_the_cause_and_no_secret():
    def text(data):
        return {"type": "kubernetes", "kubeconfig": {"data": data}}

    cases = {
        "`filename` or as `data`": text(None),
        "no kubeconfig": text("~/.kube/s3cret"),
        "line 2": text("token: s3cret\n\tusers: []"),
        "no `current-context`": text("users: null"),
        "no context 'prod'. It has: lab, stale": entry(contexts=["prod"]),
        "context 'stale' is not valid. cluster": entry(contexts=["stale"]),
        "2 entries have the `name` 'lab'": entry(contexts=["lab", {"name": "LAB"}]),
        "`namespace` cannot be used with `contexts`": entry(contexts=["lab"], namespace="x"),
        "`proxy_jump` cannot be used with `contexts`": entry(contexts=["lab"], proxy_jump={"port": 30000}),
        "should be a URL": entry(cluster={"server": "ftp://lab"}),
        "server: It should be a URL": entry(cluster={"server": "https://me:s3cret"}),
        "a URL such as": entry(cluster={"server": "https://:s3cret@127.0.0.1:1"}),
        "such as https:": entry(cluster={"server": "https://127.0.0.1:1/?token=s3cret"}),
        "config view --raw": entry(cluster={"certificate-authority-data": "DATA+OMITTED"}),
        "one is missing": entry({"client-key-data": encoded(b"s3cret")}),
        "`as` is not supported": entry({"as": "somebody"}),
        "`auth-provider` is not supported": entry({"auth-provider": {"config": {"id-token": "s3cret"}}}),
        "in place of a secret": text(HIDDEN),
    }
    for cause, bad in cases.items():
        with pytest.raises(Refused) as refusal:
            parse_config(bad)
        assert (cause in str(refusal.value), "s3cret" in str(refusal.value)) == (True, False), refusal.value
    assert "s3cret" not in repr(parse_config(entry())) + without_secrets(entry())
    (finding,) = KubernetesBackend(parse_config(entry(regions=["lab"])), uuid4()).diagnose()
    assert "Remove `regions`" in finding.message


def test_the_servers_programs_files_and_ports_are_for_global_admins(api_as):
    lead = api_as("lead", ProjectRole.ADMIN)
    for reaching in (
        entry({"exec": PLUGIN}),
        entry({"tokenFile": "token"}),
        entry({"client-certificate": "a.pem", "client-key-data": "YQ=="}),
        entry({"client-certificate-data": "YQ==", "client-key": "a.key"}),
        entry(cluster={"certificate-authority": "ca.pem"}),
        entry(cluster={"server": "HTTP://127.0.0.1:1"}),
    ):
        assert "Only a global admin" in lead.refused("backends/create", reaching).message
    assert not parse_config(entry()).uses_server_identity


def test_the_kubeconfig_is_hidden_kept_and_read_by_both_clients(cloud, api, api_as, east):
    connect(api, cloud)
    lead, member = api_as("lead", ProjectRole.ADMIN), api_as("member", ProjectRole.USER)
    shown = lead.post("backends/kubernetes/config_info")
    contexts = [{"name": "east"}, {"name": "west"}]
    assert shown == {"type": "kubernetes", "kubeconfig": {"data": HIDDEN}, "contexts": contexts}
    assert Account.objects.get().config["regions"] == ["east", "west"]  # Which guards their machines.
    named = {"type": "kubernetes", "kubeconfig": {"filename": "config"}}
    assert "Give `kubeconfig.data`" in lead.refused("backends/update", named).message

    shown = lead.post("backends/update", {"type": "kubernetes", "namespace": east.namespace})
    account = Account.objects.get()
    assert account.config["kubeconfig"] == cloud.config["kubeconfig"]
    assert cloud.plane.token not in account.encrypted_config + str(lead.post("backends/kubernetes/get_yaml"))
    (listed,) = member.post("/api/projects/main/get")["backends"]
    assert listed["config"] == {"type": "kubernetes", "namespace": east.namespace}
    (stall,) = load_stalls(account.project_id)
    assert {listing.offer.region for listing in stall.shelf.listings} == {""}
    for version in CLIENT_VERSIONS:
        command, replies = (
            [client_python(version), "-Ic", READ_REPLIES],
            json.dumps([shown, listed["config"]]),
        )
        assert subprocess.check_output(command, input=replies, text=True).split() == ["kubernetes"] * 2


def sign_in(cloud, user, **cluster):
    """Straight to the API server, with one cheap call."""
    return make_backend(cloud, cloud.config_with(user, **{"server": cloud.plane.url, **cluster})).inventory()


def test_certificates_and_names_are_used_and_their_flaws_named(cloud):
    pair, stranger = cloud.plane.authority.issue(f"CN={ACCOUNT}"), Authority()
    certified = {"client-certificate-data": encoded(pair.certificate), "client-key-data": encoded(pair.key)}
    token, untrusted = (
        {"token": f"{cloud.plane.token}\n"},
        {"certificate-authority-data": encoded(stranger.certificate)},
    )
    assert not sign_in(cloud, certified).unseen
    for encoding in ("utf-8-sig", "utf-16"):
        files = (pair.certificate, pair.key, cloud.plane.authority.certificate)
        *own, authority = (encoded(it.decode().replace("\n", "\r\n").encode(encoding)) for it in files)
        user = dict(zip(certified, own, strict=True))
        assert not sign_in(cloud, user, **{"certificate-authority-data": authority}).unseen
    assert not sign_in(cloud, token, **{"tls-server-name": SERVER_NAME}).unseen
    with pytest.warns(match="Unverified HTTPS"):
        assert not sign_in(cloud, token, **untrusted, **{"insecure-skip-tls-verify": True}).unseen
    flaws = {
        "not trusted": (token, untrusted),
        "Hostname mismatch": (token, {"tls-server-name": "other.example.com"}),
        "no PEM certificate": (token, {"certificate-authority-data": encoded(b"text")}),
        "do not match": (certified | {"client-key-data": encoded(stranger.issue("CN=x").key)}, {}),
        "no token has": ({"token": "s3cret\nmore"}, {}),
        "wrong or have expired": ({"token": "s3cret"}, {}),
        "has no credentials": ({}, {}),
        "leads to no API": (token, {"server": f"{cloud.plane.url}/dashboard"}),
    }
    for cause, (user, cluster) in flaws.items():
        with pytest.raises((Fatal, NotAllowed), match=cause) as error:
            sign_in(cloud, user, **cluster)
        assert "s3cret" not in str(error.value)


def test_a_file_is_stored_with_its_certificates_and_without_its_other_contexts(cloud, tmp_path):
    (folder := tmp_path / "kube").mkdir()
    (folder / "ca.pem").write_bytes(cloud.plane.authority.certificate)
    (folder / "token").write_text("expired\n")
    by_path = {"certificate-authority-data": None, "certificate-authority": "ca.pem"}
    text = cloud.config_with({"tokenFile": "token"}, **by_path)["kubeconfig"]["data"]
    (folder / "config").write_text(text, "utf-16", newline="\r\n")
    named = parse_config(
        {"type": "kubernetes", "kubeconfig": {"filename": "kube/config"}, "contexts": ["west"]}
    )
    config = named.with_files_read(tmp_path)
    assert "east" not in config.kubeconfig.data
    (folder / "ca.pem").unlink()
    backend = make_backend(cloud, config.model_dump())
    with pytest.raises(NotAllowed):
        backend.inventory()
    (folder / "token").write_text(cloud.plane.token)
    assert not backend.inventory().unseen
    with pytest.raises(Refused, match=r"ca.pem cannot be read: No such file"):
        named.with_files_read(tmp_path)


def test_a_name_that_no_file_can_have_is_refused(tmp_path):
    for named in ({"kubeconfig": {"filename": "a\0b"}}, entry(cluster={"certificate-authority": "a\0b"})):
        with pytest.raises(Refused):
            parse_config({"type": "kubernetes"} | named).with_files_read(tmp_path)


def test_a_plugin_runs_until_it_has_given_credentials_that_last(cloud, tmp_path, monkeypatch):
    def plugin(script, **fields):
        variables = [{"name": "FOLDER", "value": str(tmp_path)}]
        user = {"exec": PLUGIN | {"command": "sh", "args": ["-c", script], "env": variables, **fields}}
        return make_backend(cloud, cloud.config_with(user, server=cloud.plane.url) | {"contexts": ["east"]})

    def runs_for(**status):
        (tmp_path / "answer").write_text(json.dumps({"kind": "ExecCredential", "status": status}))
        (tmp_path / "runs").write_text("")
        script = 'cd "$FOLDER"; echo "$DSTACKD_HUSH$KUBERNETES_EXEC_INFO" >> runs; cat answer'
        assert not plugin(script, provideClusterInfo=True).inventory().unseen  # Two calls.
        return [json.loads(line) for line in (tmp_path / "runs").read_text().splitlines()]

    monkeypatch.setenv("DSTACKD_HUSH", "s3cret")
    (request,) = runs_for(token=cloud.plane.token, expirationTimestamp="2999-01-01T00:00:00Z")
    assert (request["apiVersion"], request["spec"]["interactive"]) == (PLUGIN["apiVersion"], False)
    assert request["spec"]["cluster"]["server"] == cloud.plane.url
    assert len(runs_for(token=cloud.plane.token, expirationTimestamp="2001-01-01T00:00:00Z")) == 2
    pair = cloud.plane.authority.issue(f"CN={ACCOUNT}")
    assert (
        len(runs_for(clientCertificateData=pair.certificate.decode(), clientKeyData=pair.key.decode())) == 1
    )
    for cause, backend in {
        "exited with 3. Unable to locate credentials": plugin(
            "echo Unable to locate credentials >&2; exit 3"
        ),
        "printed no ExecCredential": plugin("echo s3cret"),
        "cannot be run: No such file": plugin("", command=str(tmp_path / "absent")),
    }.items():
        with pytest.raises((Fatal, NotAllowed), match=cause):
            backend.check()


def test_another_servers_json_is_not_taken_for_the_clusters(cloud, monkeypatch):
    monkeypatch.setattr(cloud, "serve", lambda _: Response(200, b'{"ok": true}'))
    assert all("not as Kubernetes does" in it.message for it in make_backend(cloud).diagnose())


def test_the_documented_permissions_are_those_that_are_asked_for():
    for kind, needed in (("ClusterRole", IN_CLUSTER), ("Role", IN_NAMESPACE)):
        rules = documented_manifests()[kind]["rules"]
        assert {name: tuple(rule["verbs"]) for rule in rules for name in rule["resources"]} == needed


def test_a_missing_permission_or_a_policy_is_named_at_save(start_cloud):
    cloud = start_cloud("kubernetes")
    east = cloud.regions["east"]

    def why_refused():
        try:
            make_backend(cloud, cloud.config | {"contexts": ["east"]}).check()
        except (Fatal, NotAllowed) as error:
            return str(error)
        return ""

    with pytest.raises(NotAllowed, match=r"namespace 'default': .* the backend's `namespace`"):
        make_backend(cloud, cloud.config | {"contexts": None}).check()
    guard = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    cloud.plane.call("PATCH", f"/api/v1/namespaces/{east.namespace}", guard)
    assert 'violates PodSecurity "restricted' in wait_until(why_refused)
    rules = [it for it in documented_manifests()["Role"]["rules"] if it["resources"] != ["services"]]
    role = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{east.namespace}/roles/dstackd"
    cloud.plane.call("PATCH", role, {"rules": rules})
    wait_until(
        lambda: why_refused().endswith(f"namespace '{east.namespace}': get services, create services.")
    )
