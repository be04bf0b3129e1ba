from celery import shared_task
from django.utils import timezone

from dstackd.core.locks import exclusively
from dstackd.core.models import Project
from dstackd.usage.budgets import enforce_budgets
from dstackd.usage.ledger import catch_up
from dstackd.usage.overview import load_overview
from dstackd.usage.readings import add_look


@shared_task(name="record_usage")
def record_usage() -> None:
    add_look(load_overview(Project.objects.existing()).by_project, now=timezone.now())
    exclusively([("usage", "ledger")], _keep_books)


def _keep_books() -> None:
    catch_up(now=timezone.now())
    enforce_budgets(now=timezone.now())
