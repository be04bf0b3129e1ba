from celery import shared_task
from django.utils import timezone

from backends.models import Account
from dstackd.core.loops import answer_nudge
from dstackd.core.nudges import Task
from fleets.audit.actions import start_audits
from fleets.audit.orphans import close_unwatched
from fleets.audit.reconciler import audit_account


@shared_task(name="audit_backends")
def audit_backends() -> None:
    start_audits(Account.objects.existing())
    close_unwatched(now=timezone.now())


@shared_task(name=Task.AUDIT_BACKEND.value)
def audit_backend(account_id: str) -> None:
    answer_nudge(Task.AUDIT_BACKEND, account_id, audit_account)
