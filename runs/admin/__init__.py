from runs.admin import deployments, holders, jobs, logs, runs

__all__ = ["deployments", "holders", "jobs", "logs", "runs"]
