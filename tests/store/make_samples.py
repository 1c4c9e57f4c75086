"""Writes samples of today's formats: `python -m tests.store.make_samples`.

A sample holds the files of killed processes: a store with a finished operation and a running one,
and a worker's journal and spool with the result of the second.
"""

import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from tests.harness.cluster import Cluster
from tests.harness.daemons import ProcessHarness
from tests.harness.postgres import Postgres, find_program
from tests.harness.records import query_sqlite
from tests.harness.waiting import wait_until
from workbridge.gateway.store import schema
from workbridge.worker.operations import journal

SAMPLES = Path(__file__).parent / "samples"
CURRENT_SAMPLE = SAMPLES / f"store-{len(schema.MIGRATIONS)}-journal-{journal.FORMAT}"
FINISHED_CALL = ("echo finished", {"Idempotency-Key": "finished"})


def dump_postgres(url):
    command = [find_program("pg_dump"), "--no-owner", "--inserts", url]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    # Comments name the machine's versions, and psql's own commands differ between them.
    return "".join(f"{line}\n" for line in lines if line and not line.startswith(("--", "\\")))


def write_sample(sample, postgres_url=None):
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        closing(ProcessHarness(Path(temporary_directory))) as harness,
    ):
        cluster = Cluster(harness, database_url=postgres_url)
        worker_directory = cluster.worker.state / "workers/local"

        def read_entries():
            return journal.read_journal(worker_directory / "journal.jsonl")[1].values()

        cluster.api.call_command(*FINISHED_CALL).expect_json()
        wait_until(lambda: not read_entries())
        cluster.start_gated_command("unreported")
        cluster.gateway.kill()
        cluster.release("unreported")
        wait_until(lambda: any(entry.report for entry in read_entries()))
        cluster.worker.kill()
        shutil.copytree(worker_directory / "spool", sample / "worker/spool")
        _, records = (worker_directory / "journal.jsonl").read_bytes().split(b"\n", 1)
        header = b'{"format":%d}\n' % journal.FORMAT  # the other fields identify the machine
        (sample / "worker/journal.jsonl").write_bytes(header + records)
        if postgres_url:
            (sample / "gateway.sql").write_text(dump_postgres(postgres_url))
        else:
            query_sqlite(
                cluster.gateway.state / "gateway.db", "VACUUM INTO ?", str(sample / "gateway.db")
            )


if __name__ == "__main__":
    shutil.rmtree(CURRENT_SAMPLE, ignore_errors=True)
    write_sample(CURRENT_SAMPLE / "sqlite")
    with Postgres() as server:
        write_sample(CURRENT_SAMPLE / "postgres", server.create_database())
