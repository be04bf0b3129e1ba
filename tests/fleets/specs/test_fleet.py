from fleets.specs.fleet import FleetConfiguration, FleetSpec
from tests.support.spec_cases import cases, only_problem, parse

NODES = {
    "a number": ("2", {"min": 2, "max": 2}),
    "no maximum": ("1..", {"min": 1, "max": None}),
    "no minimum": ("..3", {"min": 0, "max": 3}),
    "a target of its own": ("{target: 2}", {"min": 0, "target": 2, "max": None}),
}

REFUSED = {
    "a target above the maximum": ("nodes: {target: 3, max: 2}", "nodes: The numbers are out of order"),
    "too many nodes": ("nodes: 0..1001", "nodes.max: Input should be less than or equal to 1000"),
    "no blocks": ("blocks: 0", "blocks: Input should be greater than or equal to 1"),
    "a word for blocks": ("blocks: all", "blocks: Input should be 'auto'"),
    "a host without a name": ("ssh_config: {hosts: [{port: 22}]}", "ssh_config.hosts.0.hostname: "),
    "a public network": ("ssh_config: {hosts: [a], network: 8.0.0.0/8}", "ssh_config.network: "),
    "a name as an address": (
        "ssh_config: {hosts: [{hostname: a, internal_ip: a}]}",
        "ssh_config.hosts.0.internal_ip: Expected a private IP address",
    ),
}


@cases(("text", "expected"), NODES)
def test_nodes_dump_as_the_client_sends_them(text, expected):
    assert parse(FleetConfiguration, f"nodes: {text}").model_dump()["nodes"] == expected


@cases(("text", "expected"), REFUSED)
def test_refusal_names_the_field(text, expected):
    assert only_problem(FleetConfiguration, text).startswith(expected)


def test_the_configuration_overrides_the_profile():
    spec = parse(
        FleetSpec, "{configuration: {idle_duration: off}, profile: {idle_duration: 5, max_price: 2}}"
    )
    merged = spec.merged_profile
    assert (merged.idle_duration, merged.max_price) == (-1, 2)
    assert (merged.spot_policy, merged.retry) == ("on-demand", False)
