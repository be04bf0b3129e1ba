"""A project with something of every kind, and for each route a call that succeeds in it."""

import json
from ipaddress import ip_network
from uuid import uuid4

from backends.calls import backend_of
from dstackd.core.ssh_keys import generate_key_pair
from dstackd.usage.ledger import catch_up
from fleets.audit.reconciler import audit_account
from fleets.link.reports import Sample
from fleets.models import Instance
from fleets.usage import store_samples
from tests.fleets.gateways.conftest import Gatehouse
from tests.support.api import latest, task
from tests.support.cloud_estate import cloud_fleet
from tests.support.code import archive, digest, upload
from tests.support.fleets import fleet_spec
from tests.support.gateways import gateway_file

ARCHIVE = archive({"train.py": b"print()"})
KEY = generate_key_pair("tour")
LOGIN = {"user": "ann", "identity_file": "key", "ssh_key": {"public": KEY.public, "private": KEY.private}}
WEBHOOK_URL = "http://127.0.0.1:1/"  # No loop runs, so nothing is ever sent.
SERVICE = {"type": "service", "port": 8000, "gateway": False, "model": "chatty", "probes": [{"type": "http"}]}
REPO = {"repo_id": "model", "repo_info": {"repo_type": "remote", "repo_name": "model"}}


def furnish(sky, settings, monkeypatch):
    """Return the bodies of the calls, by the end of their paths. A route that is not there needs none."""
    settings.WEBHOOK_NETWORKS = (ip_network("127.0.0.1/32"),)
    house = Gatehouse(sky)
    monkeypatch.setattr("fleets.gateways.reconciler.call_keeper", house.answer)
    house.start()
    bodies = _machines(sky) | _runs(sky) | _clouds(sky) | _people(sky.api) | _webhooks(sky.api)
    return bodies | _sharing(sky.api)


def _machines(sky):
    rack = sky.api.post(
        "fleets/apply", {"plan": {"spec": fleet_spec("rack", ["a.test", "b.test"], ssh_config=LOGIN)}}
    )
    host = rack["instances"][0]["id"]
    sky.answer(
        Instance.objects.get(id=host), health="warning", problems=["GPU 0 is hot."], gpus=1, gpu_driver="580"
    )
    shared = str(sky.add_host("shared", blocks=8, gpus=8, docker=True, price=8).id)
    sky.api.post("instances/cordon", {"ids": [host], "reason": "A fan is loud"})
    return {
        "fleets/get": {"name": "rack"},
        "fleets/get_plan": {"spec": cloud_fleet()},
        "fleets/apply": {"plan": {"spec": cloud_fleet("more")}},
        "fleets/create": {"spec": fleet_spec("more", ["c.test"], ssh_config=LOGIN)},
        "fleets/add_hosts": {"name": "rack", "hosts": ["c.test"]},
        "fleets/remove_hosts": {"name": "rack", "instance_nums": [1]},
        "fleets/delete_instances": {"name": "rack", "instance_nums": [1]},
        "fleets/delete": {"names": ["rack"]},
        "instances/get": {"id": host},
        "instances/get_instance_health_checks": {"fleet_name": "rack", "instance_num": 0},
        "instances/set_price": {"ids": [host], "price": 2},
        "instances/cordon": {"ids": [shared], "reason": "New driver"},
        "instances/drain": {"ids": [shared], "reason": "New driver"},
        "instances/preview_drain": {"ids": [shared], "requeue_all": True},
        "instances/uncordon": {"ids": [host]},
    }


def _runs(sky):
    api, here = sky.api, {"fleets": ["shared"]}
    train = api.submit(name="fit", retry=True, ports=[6006], resources={"gpu": 1}, **here)
    sky.end(train, exit_status=1)
    sky.skip(minutes=1)
    sky.start(train)
    sky.print(train, b"epoch 1\n")
    allocation, gpus = sky.allocation(train), [{"busy_percent": 90, "memory_bytes": 7}]
    sample = Sample(id=allocation.id, cpu_percent=1, memory_bytes=9, working_set_bytes=8, gpus=gpus)
    store_samples([(allocation.instance_id, sample)], now=sky.now)
    sky.end(api.submit(name="broken", image="busybox", **here), exit_status=2)
    sky.start(web := api.submit(name="api", **SERVICE, **here))
    sky.api.post(
        "runs/apply", {"plan": {"run_spec": task("serve", name="api", **SERVICE, **here)}, "force": True}
    )
    dev = {"type": "dev-environment", "ide": "vscode", "inactivity_duration": "1h", **here}
    sky.start(api.post("runs/apply", {"plan": {"run_spec": {"configuration": dev}}}))
    api.submit(name="nightly", schedule={"cron": "0 2 * * *"}, **here)
    api.submit(name="queued", resources={"gpu": 64}, retry=True, **here)
    api.post(
        "parameter_sweeps/submit", grid := {"name": "grid", "run_spec": task(**here), "envs": [{"RATE": "1"}]}
    )
    api.post("repos/init", REPO | {"repo_creds": {"clone_url": "https://git.test/model"}})
    upload(api, ARCHIVE)
    catch_up(now=sky.now)
    return {
        "runs/get": {"run_name": "fit"},
        "runs/wait": {"id": web["id"]},
        "runs/get_plan": {"run_spec": task(name="fit")},
        "runs/apply": {"plan": {"run_spec": task()}},
        "runs/list_deployments": {"run_name": "api"},
        "runs/rollback": {"run_name": "api", "deployment_num": 0},
        "runs/run_again": {"run_name": "broken"},
        "runs/set_priority": {"run_name": "queued", "priority": 9},
        "runs/stop": {"runs_names": ["fit"]},
        "runs/delete": {"runs_names": ["broken"]},
        "parameter_sweeps/submit": grid | {"name": "finer", "max_running": 1},
        "parameter_sweeps/get": {"name": "grid"},
        "parameter_sweeps/stop": {"name": "grid"},
        "logs/poll": {"run_name": "fit", "job_submission_id": latest(api.get(train))["id"]},
        "gpus/list": {"run_spec": task(), "group_by": ["backend"]},
        "repos/get": {"repo_id": "model", "include_creds": True},
        "repos/init": REPO,
        "repos/delete": {"repos_ids": ["model"]},
        "files/get_archive_by_hash": {"hash": digest(ARCHIVE)},
    }


def _clouds(sky):
    api, cloud = sky.api, sky.cloud
    disk = {"backend": cloud.TYPE, "region": cloud.REGIONS[0], "size": "10GB"}
    for name in ("disk", "spare"):
        api.post("volumes/create", {"configuration": disk | {"name": name}})
    sky.apply("pool")
    sky.work(seconds=10)
    api.submit(name="rented", volumes=["disk:/data"], fleets=["pool"])
    sky.boot()
    sky.work(seconds=10)
    cloud.add_machine(backend_of(sky.account).ownership_tags(uuid4()))
    audit_account(sky.account.id, now=sky.now)
    orphans = {"ids": [orphan["id"] for orphan in api.post("orphans/list")]}
    gateway = {"configuration": gateway_file(cloud, "other", domain="other.test")}
    return {
        "volumes/get": {"name": "disk"},
        "volumes/create": {"configuration": disk},
        "volumes/delete": {"names": ["spare"]},
        "gateways/get": {"name": "gate"},
        "gateways/get_plan": {"spec": {"configuration": gateway_file(cloud)}},
        "gateways/apply": {"plan": {"spec": gateway}, "force": False},
        "gateways/create": gateway,
        "gateways/delete": {"names": ["gate"]},
        "gateways/set_default": {"name": "gate"},
        "gateways/set_wildcard_domain": {"name": "gate", "wildcard_domain": "new.test"},
        "backends/create": cloud.config,
        "backends/update": cloud.config,
        "backends/create_yaml": {"config_yaml": json.dumps(cloud.config)},
        "backends/update_yaml": {"config_yaml": json.dumps(cloud.config)},
        "backends/delete": {"backends_names": []},
        "orphans/keep": orphans,
        "orphans/remove": orphans,
    }


def _people(api):
    ann, member = {"username": "ann"}, {"members": [{"username": "ann", "project_role": "user"}]}
    api.post("/api/users/create", ann | {"global_role": "user"})
    api.post("/api/projects/main/add_members", member)
    api.post("/api/projects/create", {"project_name": "empty"})
    api.post("secrets/create_or_update", {"name": "key", "value": "hush"})
    api.post("allowances/set", ann | {"max_gpus": {"H100": 8}, "monthly_budget": 100})
    token = api.post("/api/users/tokens/create", {"name": "ci"})
    key = api.post("/api/users/public_keys/add", {"key": generate_key_pair("laptop").public})
    return {
        **dict.fromkeys(["users/get_user", "users/refresh_token", "users/refresh_ssh_key"], ann),
        "add_members": member,
        "set_members": {"members": [{"username": "ann", "project_role": "admin"}]},
        "users/create": {"username": "bob", "global_role": "user"},
        "users/update": ann | {"global_role": "admin"},
        "users/delete": {"users": ["ann"]},
        "users/public_keys/add": {"key": KEY.public},
        "users/public_keys/delete": {"ids": [key["id"]]},
        "users/tokens/create": {"name": "laptop"},
        "users/tokens/revoke": {"ids": [token["id"]]},
        "projects/create": {"project_name": "lab"},
        "projects/delete": {"projects_names": ["empty"]},
        "remove_members": {"usernames": ["ann"]},
        "allowances/set": {"weight": 2, "monthly_budget": 5000, "queue_duration": "12h"},
        "allowances/delete": ann,
        "secrets/get": {"name": "key"},
        "secrets/create_or_update": {"name": "key", "value": "new"},
        "secrets/delete": {"secrets_names": ["key"]},
        "auth/get_next_redirect": {"code": "code", "state": "state"},
    }


def _sharing(api):
    api.post("/api/projects/create", {"project_name": "lender"})
    lender = api.using(project="lender")
    lender.post("fleets/create", {"spec": fleet_spec("lent", ["lent.test"], ssh_config=LOGIN)})
    lender.post(
        "exports/create", {"name": "loan", "exported_fleets": ["lent"], "importer_projects": ["main"]}
    )
    export = {"name": "gpus", "exported_fleets": ["rack"], "importer_projects": ["lender"]}
    api.post("exports/create", export)
    return {
        "fleets/list": {"include_imported": True},
        "exports/create": export | {"name": "more"},
        "exports/update": {"name": "gpus", "set_global": True},
        "exports/delete": {"name": "gpus"},
        "imports/delete": {"export_project_name": "lender", "export_name": "loan"},
    }


def _webhooks(api):
    chat = {"name": "chat"}
    for place in ("webhooks", "/api/webhooks"):
        api.post(f"{place}/create", chat | {"url": WEBHOOK_URL})
        api.post(f"{place}/send_test", chat)
    return {
        **{f"webhooks/{verb}": chat for verb in ("update", "rotate_secret", "list_deliveries", "send_test")},
        "webhooks/create": {"name": "pager", "url": WEBHOOK_URL},
        "webhooks/delete": {"names": ["chat"]},
        "webhooks/send_again": chat | {"delivery_ids": []},
    }
