from celery import shared_task


@shared_task(name="prune_history")
def prune_history() -> None:
    pass
