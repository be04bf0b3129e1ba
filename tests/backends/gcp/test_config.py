import json
from uuid import uuid4

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import ValidationError

from backends.errors import Fatal, NotAllowed
from backends.gcp.backend import GcpBackend
from backends.gcp.config import GcpConfig
from dstackd.core.errors import Refused
from tests.backends.support import make_backend

ENTRY = {"type": "gcp", "project_id": "lab", "creds": {"type": "default"}}
ELLIPTIC_KEY = ec.generate_private_key(ec.SECP256R1()).private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
)


def with_key(cloud, **changes):
    key = json.loads(cloud.config["creds"]["data"]) | changes
    return make_backend(cloud, creds={"type": "service_account", "data": json.dumps(key)})


def from_file(entry, filename):
    return GcpConfig.model_validate(entry | {"creds": {"type": "service_account", "filename": filename}})


def test_every_field_of_dstack_loads_with_a_value_or_as_null():
    fields = {
        "regions": ["us-central1"],
        "tpu": False,
        "vpc_name": "lab",
        "subnetworks": {"us-central1": "gpus"},
        "extra_vpcs": ["data-1"],
        "roce_vpcs": ["roce"],
        "vpc_project_id": "example.com:host",
        "public_ips": False,
        "nat_check": False,
        "vm_service_account": "jobs@lab.iam.gserviceaccount.com",
        "tags": {"team": "vision"},
        "preview_features": ["g4"],
    }
    assert GcpConfig.model_validate(ENTRY | fields).model_dump(exclude_none=True) == ENTRY | fields
    bare = GcpConfig.model_validate(ENTRY | dict.fromkeys(fields))
    assert (bare.vpc, bare.has_public_ips, bare.uses_server_identity) == ("default", True, True)
    assert GcpConfig.model_validate(ENTRY | {"regions": ["US-Central1"]}).regions == ["us-central1"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tpu": True}, "cannot launch TPUs"),
        ({"regions": []}, "Name a region"),
        ({"project_id": "My Project"}, "not the display name"),
        ({"vpc_name": "../other"}, "cannot be a name"),
        ({"vm_service_account": "jobs"}, "Use its email"),
        ({"roce_vpcs": ["a", "b"]}, "roce_vpcs"),
        ({"regions": ["us-east1"], "subnetworks": {"us-west1": "a"}}, "names us-west1"),
        ({"creds": {"type": "service_account"}}, "as `filename` or as `data`"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, words):
    with pytest.raises(ValidationError, match=words):
        GcpConfig.model_validate(ENTRY | fields)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_works_as_people_save_it(cloud, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "key.json").write_text(cloud.config["creds"]["data"], encoding, newline="\r\n")
    for filename, folder in (("key.json", tmp_path), ("~/key.json", tmp_path / "elsewhere")):
        config = from_file(cloud.config, filename).with_files_read(folder)
        assert GcpBackend(config, uuid4()).check() == cloud.project
        assert not config.uses_server_identity
        assert "PRIVATE KEY" not in repr(config)


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "No such file"), (b"", "empty"), (b"{\xff\xff\xff}", "not text"), (b" " * 70_000, "larger")],
    ids=range(4),
)
def test_a_key_file_that_cannot_be_read_is_named(tmp_path, content, words):
    if content is not None:
        (tmp_path / "key.json").write_bytes(content)
    with pytest.raises(Refused, match=rf"key\.json.*{words}"):
        from_file(ENTRY, "key.json").with_files_read(tmp_path)


def test_nothing_else_reads_the_file(cloud, tmp_path):
    (tmp_path / "key.json").write_text(cloud.config["creds"]["data"])
    with pytest.raises(Fatal, match=r"`creds\.data` is missing"):
        GcpBackend(from_file(cloud.config, str(tmp_path / "key.json")), uuid4()).check()


def test_an_address_in_a_key_is_never_called(cloud):
    with type(cloud)() as bystander:
        assert with_key(cloud, token_uri=f"{bystander.url}/token").check() == cloud.project
    assert bystander.calls == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"type": "external_account"}, "is not `service_account`"),
        ({"universe_domain": "elsewhere.invalid"}, "`universe_domain`"),
        ({"client_email": 7}, "no `client_email`"),
        ({"private_key": "-----BEGIN PRIVATE KEY-----\nsecret"}, "damaged"),
        ({"private_key": ELLIPTIC_KEY.decode()}, "damaged"),
    ],
    ids=range(5),
)
def test_only_a_whole_service_account_key_is_tried(cloud, changes, words):
    with pytest.raises(NotAllowed, match=words) as refusal:
        with_key(cloud, **changes).check()
    assert cloud.calls == []
    assert "BEGIN" not in str(refusal.value)


def test_a_refused_key_is_sent_once(cloud):
    with pytest.raises(NotAllowed, match="does not accept"):
        make_backend(cloud, **cloud.wrong_config).check()
    assert len(cloud.calls) == 1


def test_default_credentials_are_the_servers(cloud, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key := tmp_path / "own.json"))
    with pytest.raises(NotAllowed, match="no usable default credentials"):
        make_backend(cloud, creds={"type": "default"}).check()
    key.write_text(cloud.wrong_config["creds"]["data"])
    with pytest.raises(NotAllowed, match="invalid_grant"):
        make_backend(cloud, creds={"type": "default"}).check()
    key.write_text(cloud.config["creds"]["data"])
    assert make_backend(cloud, creds={"type": "default"}).check() == cloud.project


def test_labels_follow_gcps_rules(cloud):
    backend = make_backend(cloud, tags={"team": "vision"})
    backend.check_tags({"équipe": "", "a_1-b": "7"} | {f"k{n}": "" for n in range(59)})
    forbidden = [{"Team": "a"}, {"1st": "a"}, {"": "a"}, {"a": "v1.2"}, {"a": "x" * 64}, {"a": "b\n"}]
    for tags in forbidden:
        with pytest.raises(Fatal, match="GCP forbids"):
            backend.check_tags(tags)
    with pytest.raises(Fatal, match="there are 65"):
        backend.check_tags({f"k{n}": "" for n in range(62)})
    with pytest.raises(Fatal, match="server's own"):
        make_backend(cloud, tags={"dstackd-server": "mine"}).check()
    assert cloud.calls == []
