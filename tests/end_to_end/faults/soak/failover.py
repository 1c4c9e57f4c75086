"""Two PostgreSQL servers, which take turns as the primary."""

import shutil
from contextlib import ExitStack, contextmanager

from tests.harness.postgres import Postgres, run_psql
from tests.harness.waiting import wait_until


class PostgresPair(ExitStack):
    """`database_url` names both servers. Only `primary` runs between failovers."""

    def __enter__(self):
        super().__enter__()
        self.primary, self._standby = self.enter_context(Postgres()), Postgres()
        self.push(self._standby)
        addresses = ",".join(f"127.0.0.1:{server.port}" for server in (self.primary, self._standby))
        self.database_url = f"postgresql://workbridge@{addresses}/postgres"
        return self

    def _query_primary(self, script):
        return run_psql(self.primary.build_url("postgres"), script)

    def _set_parameter(self, name, value):
        self._query_primary(
            "SET default_transaction_read_only = off;"
            f"ALTER SYSTEM SET {name} = '{value}'; SELECT pg_reload_conf();"
        )

    def fail_over(self):
        """Create a synchronous standby, crash the primary, and promote the standby."""
        standby, url = self._standby, self.primary.build_url("postgres")
        shutil.rmtree(standby.directory / "data", ignore_errors=True)
        self._set_parameter("synchronous_standby_names", "")
        options = ("--checkpoint=fast", "--no-sync", "--no-manifest", "--write-recovery-conf")
        assert standby._spawn("pg_basebackup", f"--dbname={url}", *options).wait() == 0, standby.log
        standby.start()
        self._set_parameter("synchronous_standby_names", "*")
        query = "SELECT sync_state FROM pg_stat_replication"
        wait_until(lambda: self._query_primary(query) == "sync", "a synchronous standby")
        # Once this commit is acknowledged, the standby also has every earlier, asynchronous one.
        self._query_primary("COMMENT ON DATABASE postgres IS 'replicated'")
        self.primary.stop(crash=True)
        self.primary, self._standby = standby, self.primary
        assert self._query_primary("SELECT pg_promote()") == "t"

    @contextmanager
    def make_read_only(self):
        self._set_parameter("default_transaction_read_only", "on")
        yield
        self._set_parameter("default_transaction_read_only", "off")
