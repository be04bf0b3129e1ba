from dstackd.celery import app as celery_app  # Whatever loads Django can then send nudges.

__all__ = ["celery_app"]
