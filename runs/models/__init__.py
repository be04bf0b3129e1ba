from runs.models.code import DEFAULT_REPO_NAME, Repo, RepoLogin, Upload
from runs.models.dependencies import Dependency
from runs.models.parameter_sweeps import ParameterSweep
from runs.models.proxies import Proxy, ReplicaUse
from runs.models.runs import Job, Run
from runs.models.services import Deployment, Service

__all__ = [
    "DEFAULT_REPO_NAME",
    "Dependency",
    "Deployment",
    "Job",
    "ParameterSweep",
    "Proxy",
    "ReplicaUse",
    "Repo",
    "RepoLogin",
    "Run",
    "Service",
    "Upload",
]
