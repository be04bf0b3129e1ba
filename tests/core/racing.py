import threading
from concurrent.futures import ThreadPoolExecutor

from django.db import connection


def at_once(calls):
    """Start the calls together, each on its own thread and database connection, and return their results."""
    start = threading.Barrier(len(calls))

    def run(call):
        try:
            start.wait(60)
            return call()
        finally:
            connection.close()

    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(run, calls))
