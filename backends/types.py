from enum import StrEnum


class BackendType(StrEnum):
    """Every backend that the client knows, whether dstackd has it or not. The client fails on any other."""

    AMDDEVCLOUD = "amddevcloud"
    AWS = "aws"
    AZURE = "azure"
    CLOUDRIFT = "cloudrift"
    CRUSOE = "crusoe"
    CUDO = "cudo"
    DATACRUNCH = "datacrunch"
    DAYTONA = "daytona"
    DIGITALOCEAN = "digitalocean"
    DSTACK = "dstack"
    GCP = "gcp"
    HOTAISLE = "hotaisle"
    JARVISLABS = "jarvislabs"
    KUBERNETES = "kubernetes"
    LAMBDA = "lambda"
    LIUM = "lium"
    NEBIUS = "nebius"
    OCI = "oci"
    REMOTE = "remote"  # SSH hosts and the local fleet.
    RUNPOD = "runpod"
    SEEWEB = "seeweb"
    SLURM = "slurm"
    TENSORDOCK = "tensordock"
    VASTAI = "vastai"
    VERDA = "verda"
    VULTR = "vultr"
