"""The protocol that a confinement mechanism implements."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from workbridge.worker.sandbox.backends.checks import Finding
from workbridge.worker.sandbox.file_view import FileView
from workbridge.worker.sandbox.interface import SandboxExtensionConfig
from workbridge.worker.sandbox.plan import SandboxPlan
from workbridge.worker.sandbox.storage import RunDirectory, SandboxDirectories
from workbridge.worker.workdir import Workdir


class Backend(Protocol):
    has_private_network: bool
    """Whether commands get their own loopback, and no direct route to any other host."""
    sets_process_rlimit: bool
    """Whether commands get an RLIMIT_NPROC derived from `--max-processes`."""

    def open_run_directory(
        self, directories: SandboxDirectories
    ) -> AbstractContextManager[RunDirectory]:
        """Choose the run directory of a sandbox. It is valid until the context exits."""

    def build_plan(
        self,
        workdir: Workdir,
        directories: SandboxDirectories,
        run_directory: RunDirectory,
        extensions: Sequence[SandboxExtensionConfig],
    ) -> SandboxPlan:
        """Create the files of a sandbox and return how to start it. This blocks."""

    def build_file_view(self, workdir: Workdir) -> FileView | None:
        """Return the paths that commands can access, or None if access is not restricted."""

    def suggest_fix(self, error_message: str) -> str:
        """Return advice for the owner of a sandbox that failed to start with `error_message`."""

    def check_requirements(self) -> Iterator[Finding]:
        """Check what the backend needs from the machine, for `workbridge doctor`."""
