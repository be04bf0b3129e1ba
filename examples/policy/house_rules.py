"""A team's rules: everything names its owner, no task runs for ever, and containers stay unprivileged."""

from dstackd.plugins import Proposal, Refused

LONGEST_SECONDS = 24 * 3600
LARGEST_VOLUME_GB = 1000


def enforce(proposal: Proposal) -> None:
    configuration = proposal.spec["configuration"]
    parts = [configuration, *(configuration.get("groups") or ())]  # A service's groups override it.
    if any(part.get("privileged") or part.get("docker") for part in parts):
        raise Refused("Containers cannot be privileged here. Remove `privileged` and `docker`.")
    if proposal.kind == "volume" and (configuration.get("size") or 0) > LARGEST_VOLUME_GB:
        raise Refused(f"A volume's `size` is limited to {LARGEST_VOLUME_GB}GB.")

    if configuration["type"] in ("task", "dev-environment"):
        # A run's profile gives what its configuration leaves out.
        wanted = configuration["max_duration"] or (proposal.spec["profile"] or {}).get("max_duration")
        if not isinstance(wanted, int) or wanted > LONGEST_SECONDS:
            configuration["max_duration"] = LONGEST_SECONDS

    # Your own hosts and disks take no tags.
    if not configuration.get("ssh_config") and not configuration.get("volume_id"):
        profile_tags = (proposal.spec.get("profile") or {}).get("tags")
        configuration["tags"] = {**(configuration["tags"] or profile_tags or {}), "owner": proposal.user}
