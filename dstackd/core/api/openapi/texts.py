"""What the API's description says beyond its types."""

from dstackd.core.api.wire import Json

INTRODUCTION = """\
dstack's REST API, and routes in the same style for what dstack lacks.

- Send a token as `Authorization: Bearer <token>`. A global admin counts as an admin of every project.
- Success is always 200. A request that fails stores nothing.
- A body is JSON, or YAML if its content type says so. No body is the same as `{}`.
- An unknown field is refused.
- A spec may use the shorthand of `.dstack.yml` files, and comes back in its long form. There, sizes
  are in GB and durations in seconds.
- Times are in ISO 8601. One without a zone is in UTC.
- For a list's next page, send the time and the id of the last entry in the `prev_…` fields.
- A later release may add fields to a reply.
- Leave out the header `X-API-VERSION`. With it, replies take the shapes that an older dstack client needs.

To run a task: `runs/apply`, then `runs/wait` until it has finished, then `logs/poll`.
"""

TAGS = {
    "runs": "Tasks, services and dev environments.",
    "parameter_sweeps": "Many runs of one task, which differ in their environments.",
    "logs": "What jobs have printed.",
    "metrics": "What jobs use.",
    "repos": "The code that runs bring with them.",
    "files": "The archives behind a run's `files`. They belong to a user.",
    "gpus": "Offers, summed up.",
    "fleets": "Groups of SSH hosts or of cloud machines.",
    "instances": "The machines of fleets.",
    "volumes": "Disks that outlive runs.",
    "gateways": "Machines that publish services under a domain.",
    "proxy": "Requests to services and their models.",
    "backends": "A project's cloud accounts.",
    "audit": "Comparing what a cloud has with what the server knows.",
    "orphans": "What audits have found.",
    "secrets": "Values for `${{ secrets.name }}` in a run's spec.",
    "events": "Who did what, and when.",
    "usage": "GPU-hours and cost.",
    "allowances": "Weights, quotas and budgets of a project and its users.",
    "webhooks": "Events, sent to other systems.",
    "projects": "Projects and their members.",
    "users": "Users, with their tokens and keys.",
    "auth": "Single sign-on, as `dstack login` uses it.",
    "exports": "SSH fleets that a project shares with others.",
    "imports": "The exports that others share with a project.",
    "server": "The server's version, health and metrics.",
}

# For each status: the name of its response, and what it means.
FAILURES = {
    400: ("Refused", "Refused, for the reason in `msg`. What is missing has the code `resource_not_exists`."),
    401: ("NoToken", "The request has no token."),
    403: ("Forbidden", "The token is not valid, or its user lacks the role."),
    404: ("NotFound", "What the path names does not exist."),
    413: ("TooLarge", "The body is over the limit."),
    415: ("NotAnUpload", "The body is not `multipart/form-data`."),
    422: ("Invalid", "The request is malformed, or does not fit its schema."),
    503: ("Unavailable", "A part of the server is away. Try again."),
}

_PROJECT = "/api/project/{project_name}"
_TASK = {
    "run_name": "train",
    "configuration": {
        "type": "task",
        "commands": ["python train.py"],
        "env": ["EPOCHS=3"],
        "resources": {"gpu": "H100:2", "memory": "64GB.."},
        "max_duration": "6h",
        "retry": {"on_events": ["no-capacity"], "duration": "1d"},
    },
}
_SERVICE = {
    "run_name": "web",
    "configuration": {
        "type": "service",
        "commands": ["python -m http.server 8000"],
        "port": 8000,
        "replicas": 2,
    },
}
_FLEET = {
    "configuration": {"type": "fleet", "name": "cloud", "nodes": "0..4", "idle_duration": "10m"},
    "profile": {},
}

# Named bodies for each path.
EXAMPLES: dict[str, dict[str, Json]] = {
    f"{_PROJECT}/runs/get_plan": {"A task": {"run_spec": _TASK, "max_offers": 3}},
    f"{_PROJECT}/runs/apply": {
        "A task": {"plan": {"run_spec": _TASK}},
        "A service": {"plan": {"run_spec": _SERVICE}},
    },
    f"{_PROJECT}/runs/get": {"By name": {"run_name": "train"}},
    f"{_PROJECT}/runs/wait": {
        "Until it has finished": {"run_name": "train", "timeout": 60},
        "Until it runs": {"run_name": "train", "statuses": ["running"]},
        "For any change": {"run_name": "train", "version": 3},
    },
    f"{_PROJECT}/runs/stop": {"Gracefully": {"runs_names": ["train"]}},
    "/api/runs/list": {"The active ones": {"only_active": True, "include_jobs": False}},
    f"{_PROJECT}/gpus/list": {"By backend": {"run_spec": _TASK, "group_by": ["backend"]}},
    f"{_PROJECT}/fleets/get_plan": {"A cloud fleet": {"spec": _FLEET}},
    f"{_PROJECT}/fleets/apply": {"A cloud fleet": {"plan": {"spec": _FLEET}}},
    f"{_PROJECT}/volumes/create": {
        "On AWS": {
            "configuration": {"name": "data", "backend": "aws", "region": "us-east-1", "size": "100GB"}
        }
    },
    "/api/events/list": {"Of runs": {"include_target_types": ["run"], "limit": 20}},
}
