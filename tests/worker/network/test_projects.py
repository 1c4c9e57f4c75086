"""Real projects, through the gateway, with the default sandbox."""

import pytest

from tests.worker.network.packages import PackageIndex
from tests.worker.network.servers import run_server
from tests.worker.sandbox_fixture import UNSET_PROXY_VARIABLES, create_repository, run_git


@pytest.fixture(scope="module")
def index_address():
    # Not 127.0.0.1, which inside the sandbox is its own loopback and bypasses the proxy.
    with run_server(PackageIndex, host="127.0.0.2") as server:
        yield f"127.0.0.2:{server.port}"


@pytest.fixture(scope="module")
def up(module_harness, index_address):
    roots = [create_repository(module_harness.directory / name) for name in ("python", "node")]
    return module_harness.start_up(
        "--allow-domain", index_address, roots=roots, env=UNSET_PROXY_VARIABLES
    )


def test_a_python_project_installs_tests_and_commits(up, index_address):
    install = ".venv/bin/pip install -q --no-compile --disable-pip-version-check --retries 0"
    stdout = up.api.run_for_stdout(
        f"""set -e
        python3 -m venv .venv
        {install} --index-url http://{index_address}/simple pytest
        echo 'def test_sum(): assert 1 + 1 == 2' > test_sum.py
        .venv/bin/pytest -q
        git checkout -qb tests && git add test_sum.py && git commit -qm 'Add a test'
        """,
        timeoutMs=150_000,
    )
    assert "1 passed" in stdout
    assert run_git(up.root, "log", "-1", "--format=%s", "tests") == "Add a test"
    result = up.api.run(f"{install} --index-url https://mirror.test/simple other")
    assert "--allow-domain mirror.test" in result["stderr"].splitlines()[-1]


def test_a_node_project_installs_tests_and_commits(up, index_address):
    api = up.api.with_changes(workspace="node")
    install = "npm install --no-audit --no-fund --no-update-notifier --fetch-retries 0"
    stdout = api.run_for_stdout(
        f"""set -e
        echo '{{"scripts": {{"test": "node test.js"}}}}' > package.json
        echo 'console.log("value:", require("sample"))' > test.js
        {install} --registry http://{index_address} sample
        npm test --no-update-notifier
        git checkout -qb tests && git add *.js* && git commit -qm 'Add a test'
        """,
        timeoutMs=150_000,
    )
    assert "value: 42" in stdout
    assert run_git(up.root.parent / "node", "log", "-1", "--format=%s", "tests") == "Add a test"
    result = api.run(f"{install} --registry https://mirror.test other")
    assert "--allow-domain mirror.test" in result["stderr"].splitlines()[-1]
