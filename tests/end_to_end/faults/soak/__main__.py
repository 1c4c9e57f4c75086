"""The long form of the fault test. `scripts/soak` runs it."""

import argparse
import io
import shutil
import tempfile
import time
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path

from tests.end_to_end.faults.soak.deployment import Deployment
from tests.end_to_end.faults.soak.failover import PostgresPair
from tests.end_to_end.faults.soak.isolation import IsolatingHarness
from tests.end_to_end.faults.soak.resources import MIN_SAMPLE_COUNT
from tests.end_to_end.faults.soak.runner import SoakRunner


def parse_options():
    parser = argparse.ArgumentParser(
        prog="scripts/soak", description="Run commands under random faults, and audit the outcome."
    )
    parser.add_argument("--database", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--operations", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.faults < 2 * MIN_SAMPLE_COUNT:
        parser.error(f"--faults must be at least {2 * MIN_SAMPLE_COUNT}")
    return options


def main():
    options = parse_options()
    directory, start_time = Path(tempfile.mkdtemp(prefix="workbridge-soak-")), time.monotonic()
    print(f"Working in {directory}, which is kept if the audit fails.", flush=True)
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(io.StringIO()))  # the harness prints log tails on close
        postgres = stack.enter_context(PostgresPair()) if options.database == "postgres" else None
        harness = stack.enter_context(closing(IsolatingHarness(directory)))
        runner = SoakRunner(Deployment(harness, postgres), options.seed)
        runner.run_all_phases(options.operations, options.faults)
    for name, count in sorted(runner.counts.items()):
        print(f"{count:8,}  {name}")
    print("\nThe first and the last third of the second half:")
    for (owner, resource), (first, last) in runner.levels.compute_levels().items():
        print(f"{first:8,.0f}  {last:8,.0f}  {owner}: {resource}")
    runner.levels.check_level()
    shutil.rmtree(directory)
    print(f"The audit passed, after {time.monotonic() - start_time:.0f} s.")


if __name__ == "__main__":
    main()
