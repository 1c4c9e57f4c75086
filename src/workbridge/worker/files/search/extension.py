"""Gives commands the worker's ripgrep, if the owner has none on PATH."""

import os
import shlex
import shutil
from pathlib import Path

from workbridge.worker.files.search.ripgrep import find_executable
from workbridge.worker.sandbox.interface import SandboxExtensionConfig
from workbridge.worker.workdir import Workdir


def provide_ripgrep(workdir: Workdir, run_directory: Path) -> SandboxExtensionConfig:
    """A `SandboxExtension`."""
    if shutil.which("rg"):
        return SandboxExtensionConfig()
    executable = find_executable()
    script = f'#!/bin/sh\nexec {shlex.quote(str(executable))} "$@"\n'
    return SandboxExtensionConfig(files={"bin/rg": os.fsencode(script)}, read_only=[executable])
