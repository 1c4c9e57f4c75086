"""The long form of the fuzz test. `scripts/fuzz` runs it."""

import argparse
import sys
import tempfile
import time

from tests.fuzzing.fuzzer import fuzz_target
from tests.fuzzing.targets import TARGETS


def main():
    parser = argparse.ArgumentParser(
        prog="scripts/fuzz", description="Run Workbridge's parsers on mutated inputs."
    )
    parser.add_argument("targets", nargs="*", choices=TARGETS, metavar="TARGET", help="%(choices)s")
    parser.add_argument("--scale", type=int, default=50, help="a multiple of the short run")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    finding_count = 0
    print("accepted  rejected   CPU s  target")
    for name in options.targets or TARGETS:
        start_time = time.process_time()
        report = fuzz_target(TARGETS[name], options.seed, options.scale)
        seconds = time.process_time() - start_time
        print(f"{report.accepted_count:8,}  {report.rejected_count:8,}  {seconds:6.1f}  {name}")
        for finding in report.findings:
            with tempfile.NamedTemporaryFile(prefix=f"fuzz-{name}-", delete=False) as file:
                file.write(finding.data)
            print(f"    {finding}\n    The input is in {file.name}.")
        finding_count += len(report.findings)
        sys.stdout.flush()
    sys.exit(f"Findings: {finding_count}." if finding_count else 0)


if __name__ == "__main__":
    main()
