"""The firewall rules that let the server, and the nodes of a cluster, reach a machine."""

from contextlib import suppress
from hashlib import sha256
from typing import Any

from backends.errors import Exists, NotAllowed
from backends.gcp.networks import network_path
from backends.gcp.operations import finish
from backends.gcp.project import Project
from backends.names import name_with_suffix
from backends.protocol import Json

# Network tags, which select rules.
HOST = "dstackd-host"
GATEWAY = "dstackd-gateway"


def _from_anywhere(*ports: str) -> Json:
    return {"source_ranges": ["0.0.0.0/0"], "allowed": [{"I_p_protocol": "tcp", "ports": list(ports)}]}


_RULES: dict[str, dict[str, Json]] = {
    HOST: {
        "ssh": _from_anywhere("22"),
        "peers": {"source_tags": [HOST], "allowed": [{"I_p_protocol": "all"}]},
    },
    GATEWAY: {
        "web": _from_anywhere("22", "80", "443"),
        # The hosts' rule for port 22 may have been narrowed to the server.
        "tunnels": {
            "source_tags": [GATEWAY],
            "target_tags": [HOST],
            "allowed": [{"I_p_protocol": "tcp", "ports": ["22"]}],
        },
    },
}


def open_firewall(project: Project, tag: str) -> None:
    """A rule that exists is left as it is, so its owner may narrow it."""
    project.memo.get(("firewall", tag), lambda: _create_missing(project, tag))


def missing_rules(project: Project, tag: str) -> list[Json]:
    owner, vpc = project.config.vpc_project, project.config.vpc
    rules = (
        {
            # Names are unique in a project, and a long VPC's name is cut short.
            "name": name_with_suffix(f"dstackd-{purpose}-{vpc}", sha256(vpc.encode()).hexdigest()[:8]),
            "network": network_path(project, vpc),
            "direction": "INGRESS",
            "target_tags": [tag],
            **rule,
        }
        for purpose, rule in _RULES[tag].items()
    )
    return [
        rule for rule in rules if project.api.get("Firewalls", project=owner, firewall=rule["name"]) is None
    ]


def _create_missing(project: Project, tag: str) -> None:
    api, owner = project.api, project.config.vpc_project
    operations: list[Any] = []
    try:
        for rule in missing_rules(project, tag):
            with suppress(Exists):  # Another worker was quicker.
                operations.append(api.change("Firewalls", "insert", project=owner, firewall_resource=rule))
        for operation in operations:
            with suppress(Exists):
                finish(api, operation, project=owner)
    except NotAllowed:
        if project.config.vpc_project_id is None:  # A shared VPC's rules may be for its owner to make.
            raise
