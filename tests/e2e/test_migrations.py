"""A new release migrates beside the transactions of an earlier one's workers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg2

from tests.support import migrated
from tests.support.deployments import Deployment
from tests.support.waiting import wait_until

LOCK = "LOCK TABLE {} IN ROW EXCLUSIVE MODE".format  # As any write takes it.
WAITING = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"


def test_a_migration_that_deadlocks_with_a_worker_lets_it_finish_and_tries_again(tmp_path, postgres, redis):
    """The migration after `0004` alters jobs and then runs. A worker writes them in the other order."""
    server = Deployment.production(tmp_path, postgres, redis, local_blocks=0)
    url = server.environment["DSTACKD_DATABASE_URL"]
    migrated.migrate(tmp_path, "runs", "0004", database_url=url)

    def wait_for_queue(length):
        wait_until(lambda: len(postgres.query(WAITING, url=url)) == length, what=f"{length} to wait for jobs")

    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        worker, gate = (stack.enter_context(closing(psycopg2.connect(url))) for _ in range(2))
        stack.callback(server.kill)
        gate.cursor().execute(LOCK("runs_job"))
        # Of two that deadlock, PostgreSQL turns back the one that looks first.
        worker.cursor().execute(f"SET deadlock_timeout = '1h'; {LOCK('runs_run')}")
        starting = pool.submit(server.start, "worker-1")
        wait_for_queue(1)
        working = pool.submit(worker.cursor().execute, f"{LOCK('runs_job')}; COMMIT")
        wait_for_queue(2)

        gate.rollback()

        working.result(60)
        starting.result()
    assert "deadlock detected" in (postgres.folder / "log").read_text()
    assert postgres.query("SELECT count(*) FROM runs_parametersweep", url=url) == [(0,)]
