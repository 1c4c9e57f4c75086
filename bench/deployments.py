"""Runs the same `workbridge up` on each store, so that their calls can be interleaved."""

import os
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.clients import WorkbridgeClient, build_client_environment, wait_for_steady_state
from bench.report import format_number
from tests.harness.daemons import Gateway
from tests.harness.jwts import SIGNER
from tests.harness.postgres import Postgres

SQLITE, POSTGRES = STORES = "SQLite", "PostgreSQL"


@dataclass
class Deployment:
    """`root` is the workspace `repo`. `client` and `env` use `token`, an owner's API token."""

    up: Gateway
    root: Path
    token: str
    env: dict
    client: WorkbridgeClient
    jwt_client: WorkbridgeClient

    def renew_jwt(self):
        """Give `jwt_client` a new JWT, because one expires after a few minutes."""
        self.jwt_client.set_headers({"Authorization": f"Bearer {SIGNER.mint()}"})


@asynccontextmanager
async def run_on_each_store(harness, populate_root, get_flags=lambda root: ()):
    """Yield a `Deployment` by store. `populate_root(root)` creates a workspace's files."""
    async with AsyncExitStack() as stack:
        postgres = stack.enter_context(Postgres(durable=True))
        store_flags = {SQLITE: (), POSTGRES: ("--database-url", postgres.create_database())}
        deployments = {}
        for store, flags in store_flags.items():
            populate_root(root := harness.create_repository(f"{store}/repo"))
            os.sync()
            up = harness.start_up(*flags, *get_flags(root), roots=[root], env=SIGNER.env)
            stack.callback(up.stop)
            result = harness.run_cli("token", "create", "--owner", *flags, state=up.state)
            assert result.returncode == 0, result.stderr
            token = result.stdout.strip()
            env = build_client_environment(harness, up, token)
            env["WORKBRIDGE_STATE_DIR"] = str(up.state)
            client = await stack.enter_async_context(WorkbridgeClient(up, token))
            jwt_client = await stack.enter_async_context(WorkbridgeClient(up, SIGNER.mint()))
            await wait_for_steady_state(client, up, [root])
            deployments[store] = Deployment(up, root, token, env, client, jwt_client)
        yield deployments


def format_by_store(p50, name):
    """Format the values of `p50` for the keys `(store, name)`, if it has them."""
    return " / ".join(format_number(p50[store, name]) for store in STORES if (store, name) in p50)
