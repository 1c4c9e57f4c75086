import sys

# `python -m` searches the current directory for modules, and that may be a workspace.
if not sys.flags.safe_path:
    del sys.path[0]

from workbridge.cli import main

main(prog_name="workbridge")
