from celery import shared_task


@shared_task(name="record_usage")
def record_usage() -> None:
    pass
