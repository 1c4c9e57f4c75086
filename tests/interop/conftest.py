import fcntl
import json
import subprocess
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parent


@pytest.fixture(scope="session")
def data_provider():
    """Evaluates JavaScript with LibreChat's package as `librechat`, and a JSON value as `input`."""
    with (PACKAGE_DIRECTORY / "package.json").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test processes share the directory
        npm_flags = ("--no-package-lock", "--no-audit", "--no-fund")
        subprocess.run(
            ["npm", "install", "--ignore-scripts", *npm_flags], cwd=PACKAGE_DIRECTORY, check=True
        )

    def evaluate(expression, value=None):
        program = f"""
            const librechat = require("librechat-data-provider"), yaml = require("js-yaml");
            const input = JSON.parse(require("fs").readFileSync(0, "utf8"));
            console.log(JSON.stringify({expression}));"""
        result = subprocess.run(
            ["node", "-e", program],
            cwd=PACKAGE_DIRECTORY,
            input=json.dumps(value),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return evaluate
