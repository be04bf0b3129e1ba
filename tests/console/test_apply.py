import re

import pytest

from dstackd.command.run_files import read_run_files
from dstackd.core.actions.projects import create_project
from dstackd.core.models import User
from fleets.models import Fleet, Instance
from fleets.models.gateways import Gateway
from fleets.models.volumes import Volume
from runs.models import Run
from tests.core.api.rows import everything_stored
from tests.support.browser import MARKUP, Console, row_url, text_of
from tests.support.fleets import SshFleet
from tests.support.keys import Key

URL = "/admin/apply/"
TASK = "type: task\nname: train\ncommands:\n  - python train.py\n"
SERVICE = "type: service\nname: web\nport: 8000\ncommands: [serve]\n"
SSH_FLEET = "type: fleet\nname: rack\nssh_config:\n  user: lab\n  identity_file: {}\n  hosts: [{}]\n"


class Paster(Console):
    def plan(self, text, project="main", **fields):
        self.form = {"project": project, "yaml": text, **fields}
        self.page = text_of(self.post(URL, self.form))
        return self.page

    def apply(self, **changed):
        """Press the last plan's button. A browser sends no key again, only what stands for it."""
        shown = dict(re.findall(r'name="(apply|key-\w+-kept)" value="([^"]+)"', self.page))
        assert "apply" in shown, re.findall(r'class="error.*', self.page)
        return self.post(URL, {name: self.form[name] for name in ("project", "yaml")} | shown | changed)


@pytest.fixture
def paster(admin, project):
    return Paster(admin)


def test_a_plan_changes_nothing_and_applying_it_leads_to_the_run(paster, estate):
    estate.add_host(gpus=2, price=4)

    page = paster.plan("\ufeff" + TASK.replace("\n", "\r\n"))

    assert re.search(r"Create\s+run train in project main", page)
    assert re.search(r"2 x H100 \(80 GB\).*\$4\.00.*idle", page)
    assert not Run.objects.exists()
    assert paster.apply().url == row_url(Run.objects.get())
    assert Run.objects.get().run_spec.configuration.commands == ["python train.py"]


def test_a_plan_says_why_it_has_no_offers(paster, api, estate):
    estate.add_host()
    (job_plan,) = api.plan(resources={"gpu": "B200"})["job_plans"]

    assert job_plan["no_offers_reason"] in paster.plan(TASK + "resources: {gpu: B200}")


MISTAKES = {
    "syntax": ("type: task\ncommands: [a\nname: x", "Invalid YAML at line 3"),
    "no mapping": ("just words", "mapping"),
    "only a comment": ("# nothing", "mapping"),
    "an unknown field": (TASK + "imag: x", "Line 5, `imag`: Unknown field"),
    "a nested value": (TASK + "resources:\n  cpu: 2\n  memory: lots", "Line 7, `resources.memory"),
    "files": (TASK + "files: [/etc/passwd]", "Line 5, `files`: Only the client can upload code"),
    "repos": (TASK + "repos: [.]", "Line 5, `repos`: Only the client can upload code"),
    "a variable of the server": (TASK + "env:\n  - A=1\n  - PATH", "Line 7, `env.PATH`: It has no value"),
    "the same in a fleet": ("type: fleet\nnodes: 1\nenv: [HOME]", "Line 3, `env.HOME`: It has no value"),
    "the same in a probe": (
        SERVICE + "probes: [{type: http, url: '/${{ env.HOME }}'}]",
        "`env.HOME` is not in",
    ),
    "a value that is too long for its probe": (
        SERVICE + "probes: [{type: http, url: '/${{ env.AT }}'}]\nenv: [AT=" + "a" * 2048 + "]",
        "Line 5, `probes.0.url`",
    ),
    "a value that leaves a probe's header empty": (
        SERVICE + "probes: [{type: http, headers: [{name: Key, value: '${{ env.KEY }}'}]}]\nenv: [KEY=]",
        "Line 5, `probes.0.headers.0.value`",
    ),
    "a refusal of the server": (TASK + "working_dir: here", "`working_dir` must start with"),
    "markup": (f"type: task\ncommands: [a]\nname: '</textarea>{MARKUP}'", "cannot be the name of a run"),
}


def test_a_mistake_is_named_and_what_was_typed_is_kept(paster):
    for case, (text, message) in MISTAKES.items():
        page = paster.plan(text)
        assert message in page, (case, re.findall(r'class="error.*', page))
        assert f"{text}</textarea>" in page, case
        assert 'name="apply"' not in page, case
    assert MARKUP not in paster.post(URL, paster.form).text


def test_an_update_shows_its_changes_but_no_value_of_env(paster, api, estate):
    configuration = {
        "type": "service",
        "name": "web",
        "port": 8000,
        "commands": ["old"],
        "env": {"KEY": "hush"},
    }
    spec = {
        "run_name": "web",
        "configuration": configuration,
        "profile": {"name": "mine"},
        "ssh_key_pub": "a b",
    }
    api.post("runs/apply", {"plan": {"run_spec": spec}})

    page = paster.plan(SERVICE + "env: [KEY=new]")

    assert "<code>commands</code>, <code>env</code></p>" in page
    assert re.findall(r'class="(added|removed)">. +- (\w+)', page) == [("removed", "old"), ("added", "serve")]
    assert "hush" not in page
    paster.apply()
    assert Run.objects.get().deployment_num == 1
    assert "It is active, so 'auth' cannot change" in paster.plan(SERVICE + "auth: false")
    assert 'name="apply"' not in paster.page


def test_a_probe_gets_the_values_of_env(paster):
    paster.plan(SERVICE + "env: [AT=ready]\nprobes: [{type: http, url: '/${{ env.AT }}'}]")
    paster.apply()

    assert Run.objects.get().run_spec.configuration.probes[0].url == "/ready"


def test_a_file_given_to_up_gets_them_too_also_from_the_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("AT", "ready")
    (path := tmp_path / "web.yml").write_text(
        SERVICE + "env: [AT]\nprobes: [{type: http, url: '/${{ env.AT }}'}]"
    )
    (spec,) = read_run_files([path])
    assert spec.configuration.probes[0].url == "/ready"


def test_only_what_was_planned_is_applied(paster, admin):
    create_project("lab", owner=admin, actor=None)
    paster.plan(TASK)

    for changed in ({"yaml": TASK + "priority: 9"}, {"project": "lab"}):
        assert "Nothing was applied" in text_of(paster.apply(**changed))
    assert not Run.objects.exists()
    other = Paster(admin)
    other.plan(TASK + "priority: 3")
    other.apply()
    assert "Nothing was applied" in text_of(paster.apply())
    assert Run.objects.get().priority == 3


def test_a_key_is_asked_for_and_never_read_from_the_servers_disk(paster, tmp_path):
    key = Key(tmp_path / "key")
    text = SSH_FLEET.format(key.path, "a.test")

    page = paster.plan(text)

    assert "The server reads no file for `identity_file`" in page
    field = re.search(r'name="(key-\w+)"', page)[1]
    assert "The key is not an Ed25519" in paster.plan(text, **{field: key.public})
    assert key.private.splitlines()[2] not in paster.plan(text, **{field: key.private})
    assert paster.apply().url == row_url(Fleet.objects.get())
    assert Instance.objects.get().route.host.key.type == "ed25519"
    assert "PRIVATE KEY" not in everything_stored()


def test_a_fleets_plan_names_the_hosts_that_come_and_go(paster, api, tmp_path):
    key = Key(tmp_path / "key")
    as_the_client = {
        "identity_file": "key",
        "ssh_key": {"public": f"{key.public} me@laptop\n", "private": key.private},
    }
    SshFleet(api).apply("a.test", "b.test", ssh_config={"user": "lab", **as_the_client})
    keys = {re.search(r'name="(key-\w+)"', paster.plan(SSH_FLEET.format("key", "a.test")))[1]: key.private}

    assert "The spec stays as it is." in paster.plan(SSH_FLEET.format("key", "a.test, b.test"), **keys)
    page = paster.plan(SSH_FLEET.format("key", "b.test, c.test"), **keys)

    assert re.findall(r"<td>(\w).test:22</td><td>([\w ]+)", page) == [
        ("a", "is removed"),
        ("b", "stays"),
        ("c", "is added"),
    ]
    paster.apply()
    assert {row.hostname for row in Instance.objects.in_service()} == {"b.test", "c.test"}


def test_a_cloud_fleet_a_volume_and_a_gateway_are_applied_by_the_roles_of_their_routes(paster, sky, api_as):
    api_as("ann", "user")
    ann, place = Paster(User.objects.get(name="ann")), "backend: aws\nregion: us-east-1\n"
    volume, gateway = f"type: volume\nname: data\nsize: 10GB\n{place}", f"type: gateway\nname: gate\n{place}"

    assert ">available<" in ann.plan("type: fleet\nname: pool\nnodes: 0..2")
    assert ann.apply().url == row_url(Fleet.objects.get())
    ann.plan(volume)
    assert ann.apply().url == row_url(Volume.objects.get())
    assert "A volume cannot change" in ann.plan(volume)
    assert "A gateway takes the role 'admin'" in ann.plan(gateway)
    paster.plan(gateway)
    ann.page = paster.page
    assert "A gateway takes the role 'admin'" in text_of(ann.apply())
    assert paster.apply().url == row_url(Gateway.objects.get())


def test_a_viewer_applies_only_where_they_are_more(api_as):
    api_as("vera", "viewer")
    user = User.objects.get(name="vera")
    viewer = Paster(user)

    assert viewer.post(URL, {"project": "main", "yaml": TASK}).status_code == 403
    create_project("own", owner=user, actor=None)
    assert "Choose a project in which you have the role 'user'." in viewer.plan(TASK)
