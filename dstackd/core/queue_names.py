"""Celery's queues. The command needs their names before Django is set up."""

QUEUES = ("fast", "slow")
