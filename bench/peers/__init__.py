"""Starts the products that Workbridge is compared with, each with its default settings."""

import os
from pathlib import Path

# `scripts/bench` installs them there.
PEERS_DIRECTORY = Path(os.environ.get("BENCH_PEERS") or Path(__file__).parents[2] / ".tools/peers")
NODE_MODULES = PEERS_DIRECTORY / "node/node_modules"
