from contextlib import closing

import pytest

from tests.harness.cluster import Cluster
from tests.harness.daemons import ProcessHarness


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def team(request, tmp_path_factory):
    """One gateway and worker for each database."""
    database_url = None
    if request.param == "postgres":
        server = request.getfixturevalue("postgres_server")
        server.start()
        database_url = server.create_database()
    with closing(ProcessHarness(tmp_path_factory.mktemp("team"))) as harness:
        yield Team(harness, database_url)


class Team(Cluster):
    def __init__(self, harness, database_url):
        worker_flags = ("--conversation-worktree-root", harness.directory / "trees")
        super().__init__(harness, database_url=database_url, worker_flags=worker_flags)
        self.harness, self.database_url, self.admin = harness, database_url, self.gateway.admin

    def create_user(self, user_name, **fields):
        """Create a token for `user_name`, and return a client that sends it."""
        document = self.admin.post("/tokens", {"user": user_name, **fields}).expect_json()
        return self.api.with_changes(token=document["token"])

    def revoke(self, api):
        self.admin.post("/tokens/revoke", {"token": api.token}).expect_json()

    def run_on_database(self, *arguments):
        """Run a command that has the gateway's database and no admin token."""
        env = {"WORKBRIDGE_DATABASE_URL": self.database_url}
        result = self.harness.run_cli(*arguments, state=self.gateway.state, env=env)
        assert result.returncode == 0, result.stderr
        return result
