from celery import shared_task


@shared_task(name="process_webhooks")
def process_webhooks() -> None:
    pass
