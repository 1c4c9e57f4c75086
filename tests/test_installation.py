"""Workbridge works when installed outside its checkout."""

import re
import shutil
import subprocess
import sys
from urllib.request import urlopen

import pytest

from tests.harness.daemons import BIN, GIT_IDENTITY
from tests.reference import ROOT


def run_uv(*arguments):
    subprocess.run([BIN / "uv", "-q", *arguments], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_up_exec_and_the_dashboard_work(harness, monkeypatch, source):
    source_copy, venv = harness.directory / "copy", harness.directory / "venv"
    shutil.copytree(ROOT / "src", source_copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source_copy)
    if source == "wheel":
        run_uv("build", "--wheel", source_copy)
        (package,) = (source_copy / "dist").glob("*.whl")
    else:
        for git_arguments in ("init -q", "add .", "commit -q -m copy"):
            subprocess.run(
                ["git", *GIT_IDENTITY, *git_arguments.split()], cwd=source_copy, check=True
            )
        package = f"git+{source_copy.as_uri()}"
    run_uv("venv", "--python", sys.executable, venv)
    run_uv("pip", "install", "--python", venv, "-c", ROOT / "constraints.txt", package)
    shutil.rmtree(source_copy)

    monkeypatch.setattr("tests.harness.daemons.BIN", venv / "bin")
    up = harness.start_up(env={"WORKBRIDGE_TOKEN": None})
    result = harness.run_cli(
        "exec", "--", "cat README.md; job list >/dev/null; exit 3", state=up.state
    )
    assert (result.returncode, result.stdout) == (3, "# repo\n"), result.stderr
    assert "not found" not in result.stderr
    base_url = up.url.removesuffix("v1")
    with urlopen(base_url) as page:
        assets = re.findall(r'(?:src|href)="([^"#:]+\.(?:js|css))"', page.read().decode())
    assert assets
    for asset in assets:
        with urlopen(base_url + asset) as response:
            assert response.read()
