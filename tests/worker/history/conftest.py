from contextlib import ExitStack, closing

import pytest

from tests.worker.history.support import RecordedCheckout


@pytest.fixture
def create_checkout(tmp_path):
    """Returns a function that takes a setup command and the fields of `EngineSettings`."""
    with ExitStack() as stack:
        yield lambda setup="", **settings: stack.enter_context(
            closing(RecordedCheckout(tmp_path, setup, **settings))
        )
