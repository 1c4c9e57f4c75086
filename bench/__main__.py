"""Runs the sections named on the command line, or all of them."""

import argparse
import asyncio
import os
import pkgutil
import platform
import resource
import signal
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path

import uvloop

import bench.sections
from bench.options import OPTIONS
from bench.report import print_targets, target_results
from tests.harness.daemons import ProcessHarness

SECTION_TIMEOUT_SECONDS = 600


def load_sections():
    """Return the modules of `bench.sections` by name."""
    names = [module.name for module in pkgutil.iter_modules(bench.sections.__path__)]
    return {name: import_module(f"bench.sections.{name}") for name in names}


def parse_arguments(sections):
    descriptions = [
        f"  {name:12}{module.__doc__.splitlines()[0]}" for name, module in sections.items()
    ]
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measure Workbridge's latency, throughput and resource use.",
        epilog="\n".join(["sections:", *descriptions]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names", nargs="*", choices=sections, metavar="SECTION", help="default: all sections"
    )
    parser.add_argument(
        "--quick", action="store_true", help="use a tenth of the samples and of the large inputs"
    )
    parser.add_argument(
        "--rows",
        default="",
        metavar="REGEX",
        help="measure only the rows whose label matches, such as 'true, 8 clients'",
    )
    return parser.parse_args()


def raise_timeout(signal_number, frame):
    raise TimeoutError(f"a blocking call outlasted the timeout of {SECTION_TIMEOUT_SECONDS} s")


def run_in_new_harness(section):
    # The directory is deleted after the last section, so that no measurement waits for that I/O.
    harness = ProcessHarness(Path(tempfile.mkdtemp(dir=OPTIONS.shared_directory)))
    # `wait_for` cannot interrupt a blocking call, such as `subprocess.run`.
    signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, SECTION_TIMEOUT_SECONDS + 10, 10)
    try:
        uvloop.run(asyncio.wait_for(section.run_section(harness), SECTION_TIMEOUT_SECONDS))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        with redirect_stdout(StringIO()):  # close() prints the daemons' logs
            harness.close()


def report_section(name, section):
    """Run `section`, print its targets, and return whether it succeeded."""
    print(f"## `{name}`\n\n{section.__doc__.splitlines()[0]}\n", flush=True)
    first_index, start_time = len(target_results), time.monotonic()
    load_average, has_succeeded = os.getloadavg()[0], True
    try:
        run_in_new_harness(section)
    except Exception:
        traceback.print_exc()
        print("**This section failed, so its rows are incomplete.**\n")
        has_succeeded = False
    print_targets(target_results[first_index:])
    seconds = time.monotonic() - start_time
    print(f"{name}: {seconds:.0f} s, from a load average of {load_average:.1f}", file=sys.stderr)
    return has_succeeded


def main():
    sections = load_sections()
    arguments = parse_arguments(sections)
    OPTIONS.is_quick, OPTIONS.row_pattern = arguments.quick, arguments.rows
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    print(
        f"{os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}."
        + " Quick scale: the targets apply to the full scale." * arguments.quick
        + "\n"
    )
    # /var/tmp, because /tmp is often a tmpfs, on which disk writes would cost nothing.
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/var/tmp") as directory:
        OPTIONS.shared_directory = Path(directory)
        failed_names = [
            name for name in arguments.names or sections if not report_section(name, sections[name])
        ]
        met_count = sum(result.is_met for result in target_results)
        print(f"{met_count} of {len(target_results)} targets are met.", flush=True)
    if failed_names:
        sys.exit(f"Failed sections: {', '.join(failed_names)}")


main()
