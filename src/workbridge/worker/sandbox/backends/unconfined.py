"""The backend of `--sandbox none`: commands are supervised, but have all of the owner's access."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from workbridge.worker.sandbox import environment, plan
from workbridge.worker.sandbox.backends.checks import Finding
from workbridge.worker.sandbox.interface import SandboxExtensionConfig
from workbridge.worker.sandbox.settings import SandboxSettings
from workbridge.worker.sandbox.storage import RunDirectory, SandboxDirectories, remove_tree
from workbridge.worker.workdir import Workdir


class UnconfinedBackend:
    has_private_network = False
    sets_process_rlimit = False

    def __init__(self, settings: SandboxSettings) -> None:
        self._settings = settings

    @contextmanager
    def open_run_directory(self, directories: SandboxDirectories) -> Iterator[RunDirectory]:
        # Commands connect to Unix sockets in it, whose paths are limited to about 100 bytes.
        parent = Path(tempfile.mkdtemp(prefix="workbridge-"))
        try:
            yield RunDirectory(host_path=parent / "run", sandbox_path=parent / "run")
        finally:
            remove_tree(parent)

    def build_plan(
        self,
        workdir: Workdir,
        directories: SandboxDirectories,
        run_directory: RunDirectory,
        extensions: Sequence[SandboxExtensionConfig],
    ) -> plan.SandboxPlan:
        user_variables = environment.build_user_variables(
            os.geteuid(), directories.home, directories.tmp
        )
        setup = plan.prepare_sandbox(
            self._settings, workdir, directories, run_directory, extensions, user_variables
        )
        return plan.SandboxPlan(plan.build_zygote_command(plan.INSIDE_PACKAGE.parent), setup)

    def build_file_view(self, workdir: Workdir) -> None:
        return None

    def suggest_fix(self, error_message: str) -> str:
        return "Check that `bash` and the worker's Python run with an empty environment."

    def check_requirements(self) -> Iterator[Finding]:
        text = "It is off, so commands can do all that you can. Drop `--sandbox none` to enable it."
        yield Finding("warning", "sandbox", text)
