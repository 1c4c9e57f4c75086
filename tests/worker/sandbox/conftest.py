from contextlib import closing

import pytest

from tests.worker.sandbox.machine import ACCOUNTS, Machine


@pytest.fixture(params=ACCOUNTS)
def machine(request):
    """A `Machine` for every account type that the current user can test."""
    with closing(Machine(request.param)) as machine:
        yield machine


@pytest.fixture
def own_machine():
    """A `Machine` of the current user, for behaviour that does not depend on the account."""
    with closing(Machine("self")) as machine:
        yield machine


@pytest.fixture(params=["bubblewrap", "none"])
def mode(request):
    return request.param
