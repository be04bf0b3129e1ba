import logging

import pytest
import yaml

from backends.models import Account
from dstackd.command import backend as command
from dstackd.command.server_config import apply_server_config, read_server_config
from dstackd.core.errors import Refused
from dstackd.core.models import Project
from tests.support.clouds import on_every_cloud


@pytest.fixture
def write(tmp_path):
    """As Notepad would."""

    def write(*projects, **sections):
        path = tmp_path / "server" / "config.yml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(yaml.safe_dump({"projects": list(projects), **sections}), "utf-8-sig", newline="\r\n")
        return path

    return write


@pytest.fixture
def apply(admin, project, caplog):
    def apply(path):
        caplog.clear()
        with caplog.at_level(logging.INFO, "dstackd"):
            return apply_server_config(read_server_config(path), admin)

    return apply


def test_what_cannot_be_applied_is_named_and_stops_nothing_else(cloud, write, apply, caplog):
    path = write(
        {"name": "main", "backends": [{"type": "azure", "tenant_id": "x"}, cloud.wrong_config]},
        {"name": "no good"},
        {"name": "lab", "backends": [{"type": "gcp"}, cloud.wrong_config, cloud.config]},
        encryption={"keys": [{"type": "aes", "name": "key1", "secret": "hush"}]},
        default_permissions={
            "allow_non_admins_create_projects": False,
            "allow_managers_manage_secrets": False,
        },
    )
    written = path.read_bytes()

    assert not apply(path)

    assert list(Account.objects.values_list("project__name", "name")) == [("lab", "aws")]
    for report in (
        "'azure' of project 'main' is not applied. This server has no backend 'azure'",
        "'aws' of project 'main' is not applied. The credentials",
        "'gcp' of project 'lab' is not applied. The backend 'gcp' is not valid.",
        "'no good' cannot be the name",
        "has backend 'aws' twice",
        "`encryption` has no effect",
        "`default_permissions.allow_non_admins_create_projects` has no effect",
    ):
        assert report in caplog.text
    for unsaid in ("allow_managers", "hush", cloud.config["creds"]["secret_key"]):
        assert unsaid not in caplog.text
    assert path.read_bytes() == written


def test_a_plugin_that_would_not_be_enforced_is_refused(write):
    with pytest.raises(Refused, match="'rest_plugin', which this server would not enforce"):
        read_server_config(write({"name": "main"}, plugins=["rest_plugin"]))


def test_an_unchanged_entry_costs_no_call_and_one_that_is_left_out_stays(cloud, write, apply, caplog):
    path = write({"name": "main", "backends": [cloud.config]}, encryption={"keys": []})
    assert apply(path)
    calls = len(cloud.calls)

    assert apply(path)
    assert (len(cloud.calls), [record.levelname for record in caplog.records]) == (calls, ["INFO"])

    assert apply(write({"name": "main", "backends": [cloud.config | {"tags": {"team": "vision"}}]}))
    assert apply(write({"name": "main", "backends": None}))
    assert "'aws' of project 'main' is not in the file, and stays" in caplog.text
    assert Account.objects.existing().get().config["tags"] == {"team": "vision"}
    assert Project.objects.count() == 1


def test_a_key_file_is_found_beside_the_file_or_in_the_working_folder(
    start_cloud, write, apply, caplog, tmp_path, monkeypatch
):
    cloud = start_cloud("gcp")
    path = write(
        {
            "name": "main",
            "backends": [cloud.config | {"creds": {"type": "service_account", "filename": "key.json"}}],
        }
    )
    monkeypatch.chdir(tmp_path)
    assert not apply(path)
    assert "key.json" in caplog.text

    (path.parent / "key.json").write_text(cloud.config["creds"]["data"])
    assert apply(path)
    (path.parent / "key.json").rename(tmp_path / "key.json")
    assert apply(path)
    assert "is unchanged" in caplog.text


MALFORMED = {
    "": "Input should be a mapping",
    "project: []": "projects: Field required",
    "projects:\n- name: main\n  backend: []": "projects.0.backend: Unknown field",
    "projects:\n- name: main\n  backends:\n  - creds: {secret_key: hush}": "backends.0.type: Field req",
    "projects:\n\t- name: hush": "indent with spaces",
    None: "No such file",
}


@pytest.mark.parametrize(("text", "cause"), MALFORMED.items())
def test_a_malformed_file_is_refused_with_its_path_and_the_cause(tmp_path, text, cause):
    path = tmp_path / "config.yml"
    if text is not None:
        path.write_text(text)

    with pytest.raises(Refused, match=f"^{path}: .*{cause}") as raised:
        read_server_config(path)

    assert "hush" not in str(raised.value)


@on_every_cloud
def test_check_tries_a_files_backends_without_a_database(cloud, write, capsys, settings):
    path = write(
        {"name": "main", "backends": [cloud.config]}, {"name": "lab", "backends": [cloud.wrong_config]}
    )

    def check(project, kind=None):
        return command.check(path, project, kind), capsys.readouterr().out

    status, said = check("main", cloud.TYPE.upper())
    assert (status, "FAIL" in said, "ok    offers: Available" in said) == (0, False, True), said
    status, said = check("lab")
    assert (status, "FAIL  credentials" in said) == (1, True), said
    settings.CATALOGUE_URL = "/no/catalogue"
    status, said = check("main")
    assert (status, said.count("FAIL"), "FAIL  catalogue" in said) == (1, 1, True), said
    with pytest.raises(Refused, match=f"no such backend. It has: {cloud.TYPE} in main"):
        check("main", "azure")
    assert cloud.vms == []
