from runs.admin import deployments, drains, holders, jobs, logs, runs

__all__ = ["deployments", "drains", "holders", "jobs", "logs", "runs"]
