import pytest

from dstackd.core.errors import MalformedDocument
from runs.specs.files import AnyConfiguration, parse_configuration
from tests.support.spec_cases import cases, only_problem, parse

TASK = "type: task\ncommands: [run]\n"
SERVICE = "type: service\nport: 80\ncommands: [run]\n"
GROUPED = "type: service\nport: 80\n"
DEV = "type: dev-environment\n"

SHORTHAND = {
    "a bare 3.10": ("python: 3.10", "python: '3.10'"),
    "a port": ("ports: [80]", "ports: [{local_port: 80, container_port: 80}]"),
    "any local port": ("ports: ['*:80']", "ports: [{container_port: 80}]"),
    "a volume": ("volumes: ['a:/b/']", "volumes: [{name: a, path: /b}]"),
    "an instance's folder": ("volumes: ['/a:/b']", "volumes: [{instance_path: /a, path: /b}]"),
    "a repo's URL": ("repos: ['https://h/r:/r']", "repos: [{url: 'https://h/r', path: /r}]"),
    "a repo over SSH": ("repos: ['git@h:r']", "repos: [{url: 'git@h:r'}]"),
    "a repo on Windows": ("repos: ['C:/r:/r']", "repos: [{local_path: 'C:/r', path: /r}]"),
    "one path for a file": ("files: [~/a]", "files: [{local_path: ~/a, path: ~/a}]"),
    "seconds": ("max_duration: 10s", "max_duration: 10"),
    "never idle": ("idle_duration: off", "idle_duration: -1"),
}

REFUSED = {
    "an empty file": ("", ": Expected a mapping whose `type` is one of `task`, "),
    "no type": ("name: a", "type: Set it to one of `task`, "),
    "a preset": ("type: preset", "type: dstackd does not support `preset`"),
    "a misspelt field": (TASK + "comands: []", "comands: Unknown field"),
    "a negative duration": (TASK + "max_duration: -10", "max_duration: A duration cannot be negative"),
    "nothing to run": ("type: task", ": The configuration has nothing to run"),
    "two sources of an image": (TASK + "image: a\npython: 3.12", ": `image` cannot be used with `python`"),
    "too many nodes": (TASK + "nodes: 1001", "nodes: Input should be less than or equal to 1000"),
    "too many nodes in all": (
        "type: task\nimage: a\ngroups: [{nodes: 1000}, {}]",
        ": `groups` have 1,001 nodes in all",
    ),
    "commands beside groups": (
        TASK + "groups: [{commands: [a]}]",
        ": `groups` cannot be used with `commands`",
    ),
    "a name taken by position": (
        "type: task\nimage: a\ngroups: [{name: '1'}, {}]",
        "groups: 2 entries have the `name` '1'",
    ),
    "a port out of range": (TASK + "ports: ['80:70000']", "ports.0.container_port: "),
    "a relative mount": (TASK + "volumes: ['a:b']", "volumes.0.path: The path must start with `/`"),
    "a mount that climbs": (TASK + "volumes: ['/a/..:/b']", "volumes.0.instance_path: "),
    "two repos": (TASK + "repos: [a, b]", "repos: List should have at most 1 item"),
    "another user's home": (TASK + "repos: ['.:~bob']", "repos.0.path: `~user` is not supported"),
    "a Windows path in the job": (TASK + "files: ['C:/a']", "files.0.path: Jobs run on Linux"),
    "an empty group of users": (TASK + "user: 'bob:'", "user: Write `user` or `user:group`"),
    "a relative shell": (TASK + "shell: zsh", "shell: Use `sh`, `bash` or an absolute path"),
    "a range without scaling": (SERVICE + "replicas: 1..2", ": `replicas` is a range"),
    "scaling without a range": (SERVICE + "scaling: {metric: rps, target: 1}", ": `scaling` has no room"),
    "endless replicas": (SERVICE + "replicas: 1..", "replicas: Replicas need a maximum"),
    "too many replicas": (SERVICE + "replicas: 1001", "replicas: Replicas need a maximum of at most 1,000"),
    "too many replicas in all": (
        GROUPED + "image: a\ngroups: [{replicas: 1000}, {replicas: 1}]",
        ": `groups` have up to 1,001 replicas",
    ),
    "a group with nothing to run": (GROUPED + "groups: [{replicas: 1}]", ": Group '0' has nothing to run"),
    "a group against its service": (
        GROUPED + "image: a\ngroups: [{replicas: 1, nvcc: false}]",
        ": Group '0' cannot set `nvcc`",
    ),
    "two routers": (
        GROUPED + "image: a\ngroups: [{replicas: 1, router: {}}, {replicas: 1, router: {}}]",
        ": Several `groups` have a `router`",
    ),
    "a replicated router": (
        GROUPED + "image: a\ngroups: [{replicas: 2, router: {}}]",
        "groups.0: A group with a `router` has exactly one",
    ),
    "a probe twice": (SERVICE + "probes: [{type: http}, {type: http}]", "probes: Two probes are the same"),
    "a body on a GET": (SERVICE + "probes: [{type: http, method: get, body: a}]", "probes.0.body: "),
    "a brace in a prefix": (SERVICE + "rate_limits: [{prefix: '/a}', rps: 1}]", "rate_limits.0.prefix: "),
    "a model without a format": (SERVICE + "model: {name: a}", "model.format: Set it to one of"),
    "an IDE's entrypoint": (DEV + "entrypoint: a", "entrypoint: A dev environment has no entrypoint"),
    "a version of no IDE": (DEV + "version: '1'", "version: This is the version of an IDE"),
    "a backend without volumes": ("type: volume\nbackend: azure", "backend: Set it to one of `aws`, "),
    "a size for elastic storage": ("type: volume\nbackend: lium\nsize: 1", "size: Unknown field"),
    "a gateway's router": (
        "type: gateway\nbackend: aws\nregion: a\nrouter: {type: sglang}",
        "router: A gateway cannot have a router",
    ),
}


@cases(("short", "long"), SHORTHAND)
def test_shorthand_means_the_long_form(short, long):
    assert parse(AnyConfiguration, TASK + short) == parse(AnyConfiguration, TASK + long)


@cases(("text", "expected"), REFUSED)
def test_refusal_names_the_field(text, expected):
    assert only_problem(AnyConfiguration, text).startswith(expected)


def test_a_file_saved_on_windows_is_read():
    assert parse_configuration(TASK.replace("\n", "\r\n").encode("utf-16")).commands == ["run"]


def test_broken_yaml_is_a_malformed_document():
    with pytest.raises(MalformedDocument, match="line 2"):
        parse_configuration(b"type: task\n  commands: x")
