import json
import sys

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from backends.configs import dump_config, parse_config
from backends.errors import Fatal, NotAllowed
from backends.nebius.backend import NebiusBackend
from dstackd.core.errors import Refused
from tests.backends.nebius.support import FAR_REGION, REGION, SERVER_ID, make_backend, survey

IDS = {"service_account_id": "serviceaccount-e00a", "public_key_id": "publickey-e00b"}


def read(folder, **creds):
    return parse_config({"type": "nebius", "creds": {"type": "service_account", **creds}}).with_files_read(
        folder
    )


def test_each_form_of_credentials_signs_in_as_people_save_it(cloud, tmp_path):
    creds = cloud.config["creds"]
    pem, ids = creds["private_key_content"], {name: creds[name] for name in IDS}
    subject = {"alg": "RS256", "private-key": pem, "kid": ids["public_key_id"]}
    subject |= dict.fromkeys(("iss", "sub"), ids["service_account_id"])
    (tmp_path / "key.json").write_text(json.dumps({"subject-credentials": subject}), encoding="utf-16")
    (tmp_path / "key.pem").write_text(pem, encoding="utf-8-sig", newline="\r\n")
    for form in ({"filename": "key.json"}, ids | {"private_key_file": "key.pem"}):
        stored = NebiusBackend.CONFIG.model_validate_json(dump_config(read(tmp_path, **form)))
        assert NebiusBackend(stored, SERVER_ID).check() == cloud.tenant_id
        assert "PRIVATE" not in repr(stored)
        with pytest.raises(Fatal, match="Only the server's configuration file"):
            make_backend(cloud, creds=form).check()


def test_a_bad_entry_or_file_names_the_cause(tmp_path):
    files = {
        "empty": "",
        "pem": "-----BEGIN s3cret",
        "list": "[]",
        "half": '{"subject-credentials": {"sub": "a"}}',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    cases = {
        "Give `filename`, or else": IDS,
        r"`creds.filename` \(none\) cannot be read: No such file": {"filename": "none"},
        r"`creds.private_key_file` \(empty\) cannot be read: it is empty": IDS
        | {"private_key_file": "empty"},
        "it is a bare key": {"filename": "pem"},
        "it is not such JSON": {"filename": "list"},
        "it has no `kid`": {"filename": "half"},
    }
    for cause, creds in cases.items():
        with pytest.raises(Refused, match=cause) as caught:
            read(tmp_path, **creds)
        assert "s3cret" not in str(caught.value)
    with pytest.raises(Refused, match="projects: It is empty"):
        parse_config({"type": "nebius", "creds": {"filename": "key.json"}, "projects": []})


def test_a_wrong_key_names_the_cause(cloud):
    key, pem, pkcs8 = (
        ed25519.Ed25519PrivateKey.generate(),
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
    )
    keys = {
        "is not an RSA key": key.private_bytes(pem, pkcs8, serialization.NoEncryption()),
        "has a passphrase": key.private_bytes(pem, pkcs8, serialization.BestAvailableEncryption(b"x")),
        "is a public key": key.public_key().public_bytes(
            pem, serialization.PublicFormat.SubjectPublicKeyInfo
        ),
        "is damaged": b"s3cret",
        "as in a JSON file": rb"-----BEGIN PRIVATE KEY-----\ns3cret\n-----END PRIVATE KEY-----",
    }
    for cause, text in keys.items():
        with pytest.raises(NotAllowed, match=cause):
            make_backend(cloud, creds=IDS | {"private_key_content": text.decode()}).check()
    assert cloud.calls == []
    with pytest.raises(NotAllowed, match=r"publickey-e00b not found\. Check that the service account"):
        make_backend(cloud, creds=cloud.config["creds"] | IDS).check()


def test_a_check_without_the_sdk_says_how_to_install_it(cloud, monkeypatch):
    monkeypatch.delitem(sys.modules, "backends.nebius.sdk", raising=False)
    monkeypatch.setitem(sys.modules, "nebius.sdk", None)
    with pytest.raises(Fatal, match=r'pip install "\.\[nebius\]"'):
        make_backend(cloud).check()


def test_a_region_gets_the_named_project_or_its_only_one_or_its_default_one(cloud):
    default, second = cloud.projects[REGION], cloud.add_project(REGION, "research")
    lone, parked = cloud.add_project("eu-west1", "lone"), cloud.add_project("me-west1", "old", "PARKED")
    cloud.add_project("uk-south1", "default-uk")
    everywhere = make_backend(cloud, regions=None)
    assert everywhere.check() == cloud.tenant_id
    assert list(everywhere.tenant.projects()) == [REGION, "eu-west1", "uk-south1", FAR_REGION]
    assert [everywhere.tenant.project_in(it) for it in (REGION, "eu-west1")] == [default, lone]

    cloud.roles[cloud.tenant_id] = None
    with pytest.raises(NotAllowed, match="name them in `projects`"):
        everywhere.check()
    named = make_backend(cloud, projects=[second, lone], regions=[REGION.upper()])
    assert named.check() != cloud.tenant_id
    assert named.tenant.project_in(REGION) == second
    assert {it.offer.region for it in survey(named, cloud.catalogue()).listings} == {REGION}

    del cloud.roles[cloud.tenant_id]
    cloud.add_project("eu-west1", "other")
    cases = {
        "eu-west1 has several projects": {"regions": None},
        "Keep one for each region": {"projects": [default, second]},
        f"`projects` has no project in {REGION}, {FAR_REGION}, only in me-west1": {"projects": [parked]},
        "no project project-e00typo": {"projects": ["project-e00typo"]},
        "Give a project's id": {"projects": ["research"]},
        "'Team: x' cannot be a label": {"tags": {"Team": "x"}},
        "the server's own": {"tags": {"dstackd-token": "x"}},
    }
    for cause, fields in cases.items():
        with pytest.raises(Fatal, match=cause):
            make_backend(cloud, **fields).check()


def test_a_missing_role_or_subnet_is_found_before_anything_is_made(cloud, backend):
    cloud.roles[cloud.projects[REGION]] = "viewer"
    (subnet,) = cloud.store.under("Subnet", cloud.projects[FAR_REGION])
    del cloud.store.of["Subnet"][subnet["metadata"]["id"]]
    with pytest.raises(NotAllowed, match=f"`editor` of {cloud.projects[REGION]} in {REGION}"):
        backend.check()
    findings = list(make_backend(cloud, tags={"Team": "x"}).diagnose())
    assert [it.is_ok for it in findings] == [False, True, True, True, False, False]
    assert "has 0 subnets" in findings[-1].message
    assert cloud.store.operations == []
