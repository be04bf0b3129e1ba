from contextlib import contextmanager
from uuid import UUID

import pytest
from celery.signals import before_task_publish

from dstackd.core.nudges import Task, accept_nudge
from tests.fleets.audit.auditor import Auditor


@pytest.fixture
def cloud(request, start_cloud):
    """Unless the test says otherwise, the stand-in that costs least to start."""
    return start_cloud(getattr(request, "param", "gcp"))


@pytest.fixture
def auditor(api, cloud):
    return Auditor(api, cloud)


@pytest.fixture
def nudges(django_capture_on_commit_callbacks):
    """Gathers the ids for which a task is enqueued within a block."""

    @contextmanager
    def gather(task):
        sent = []

        def take(sender, body, **_):
            subject_id = UUID(body[0][0])
            accept_nudge(Task(sender), subject_id)
            if sender == task:
                sent.append(subject_id)

        before_task_publish.connect(take)
        with django_capture_on_commit_callbacks(execute=True):
            yield sent
        before_task_publish.disconnect(take)

    return gather
