"""The confinement mechanisms that `--sandbox` selects. Each implements `interface.Backend`."""

from workbridge.worker.sandbox.backends.bubblewrap import BubblewrapBackend
from workbridge.worker.sandbox.backends.interface import Backend
from workbridge.worker.sandbox.backends.unconfined import UnconfinedBackend
from workbridge.worker.sandbox.settings import SandboxSettings


def create_backend(settings: SandboxSettings) -> Backend:
    """Return the backend that `settings.sandbox` names. This does no I/O."""
    match settings.sandbox:
        case "bubblewrap":
            return BubblewrapBackend(settings)
        case "none":
            return UnconfinedBackend(settings)
