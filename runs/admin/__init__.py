from runs.admin import deployments, drains, holders, jobs, logs, parameter_sweeps, runs

__all__ = ["deployments", "drains", "holders", "jobs", "logs", "parameter_sweeps", "runs"]
