from runs.models.code import DEFAULT_REPO_NAME, Repo, RepoLogin, Upload
from runs.models.proxies import Proxy, ReplicaUse
from runs.models.runs import Job, Run
from runs.models.services import Deployment, Service

__all__ = [
    "DEFAULT_REPO_NAME",
    "Deployment",
    "Job",
    "Proxy",
    "ReplicaUse",
    "Repo",
    "RepoLogin",
    "Run",
    "Service",
    "Upload",
]
