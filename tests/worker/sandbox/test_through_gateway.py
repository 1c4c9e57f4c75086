"""Real projects and real limits, through a gateway and a worker with the default sandbox."""

import importlib.metadata
import resource
import shutil
from pathlib import Path

import pytest

from tests.harness.waiting import wait_until

COMMIT = "git checkout -qb feature && git add . && git commit -qm work"
AUTHOR = "git log -1 --format='%an on %D'"


@pytest.fixture(scope="module")
def up(module_harness):
    home = module_harness.directory / "home"
    home.mkdir()
    (home / ".gitconfig").write_text("[user]\nname = The Owner\nemail = owner@example.com")
    (home / "secret").write_text("hunter2")
    roots = [module_harness.create_repository(name) for name in ("repo", "c", "python", "web")]
    (roots[1] / "secret").write_text("hunter2")
    # The state directory is inside the first workspace.
    env = {"HOME": home, "OWNERS_SECRET": "hunter2"}
    return module_harness.start_up(roots=roots, env=env, state=roots[0] / "state")


def filter_successful(api, *commands):
    return [command for command in commands if api.run(command)["exitCode"] == 0]


def write_files(api, files):
    for path, content in files.items():
        api.call_tool("write_file", path=path, content=content).expect_json()


def test_commands_inherit_the_descriptor_limit_of_the_owners_shell(harness, mode):
    up = harness.start_up(f"--sandbox={mode}", prefix=["prlimit", "--nofile=1000:2000"])
    assert resource.prlimit(up.pid, resource.RLIMIT_NOFILE) == (2000, 2000)
    assert up.api.run_for_stdout("ulimit -Sn; ulimit -Hn") == "1000\n2000\n"


def test_a_c_project_builds_with_make(up):
    api = up.api.with_changes(workspace="c")
    source = '#include <stdio.h>\nint main(void) { puts("built"); }\n'
    write_files(api, {"main.c": source, "Makefile": "main: main.c\n\t$(CC) -o $@ $<\n"})
    assert api.run_for_stdout("make -s && ./main") == "built\n"


def test_a_python_project_creates_a_venv_runs_tests_and_commits(up, module_harness):
    api = up.api.with_changes(workspace="python")
    for name in "pytest", "pluggy", "iniconfig", "packaging", "pygments":
        for file in importlib.metadata.files(name):
            if ".." not in file.parts and Path(file.locate()).exists():
                copy = module_harness.directory / "python/vendor" / file
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file.locate(), copy)
    tests = "import sys\n\ndef test_venv():\n    assert sys.prefix.endswith('.venv')\n"
    write_files(api, {"test_venv.py": tests, ".gitignore": ".venv\nvendor\n"})
    api.run_for_stdout("python3 -m venv --without-pip .venv")
    assert "1 passed" in api.run_for_stdout(
        "PYTHONPATH=vendor .venv/bin/python -m pytest test_venv.py"
    )
    assert api.run_for_stdout(f"{COMMIT} && {AUTHOR}") == "The Owner on HEAD -> feature\n"


def test_chromium_fetches_a_dev_server_that_another_command_runs(up):
    api = up.api.with_changes(workspace="web")
    page = "<body><script>document.body.append(6 * 7, ' rendered')</script>"
    serve = "require('http').createServer((_, r) => r.end(require('fs').readFileSync('page')))"
    write_files(api, {"page": page, "serve.js": f"{serve}.listen(3000, () => console.log('up'))"})
    server = api.start("node serve.js", detached=True)
    api.wait_for_output(server, "up")
    flags = "--headless --disable-gpu --disable-background-networking --dump-dom"
    assert "42 rendered" in api.run_for_stdout(
        f"chromium {flags} http://127.0.0.1:3000", timeoutMs=120_000
    )
    api.cancel(server)
    assert api.wait_until_finished(server)["state"] == "cancelled"


def test_package_manager_cache_persists_between_commands(up):
    api = up.api.with_changes(workspace="web")
    api.run_for_stdout("npm cache verify")
    assert api.run_for_stdout("cd; ls -d .npm/_cacache") == ".npm/_cacache\n"


def test_a_command_reads_no_secret(up, module_harness):
    secrets = [
        module_harness.directory / "home/secret",
        module_harness.directory / "c/secret",
        up.state / "url",
    ]
    assert all(path.exists() for path in secrets)
    assert filter_successful(up.api, *(f"cat {path}" for path in secrets), "cat README.md") == [
        "cat README.md"
    ]
    environments = up.api.run("env; cat /proc/*/environ")["stdout"]
    assert (
        "PATH=" in environments
        and "hunter2" not in environments
        and up.api.token not in environments
    )


def test_a_command_writes_neither_outside_nor_to_the_owners_git_config_or_hooks(up, module_harness):
    def assert_private_git_writes():
        owners_config = (up.root / ".git/config").read_text()
        up.api.run_for_stdout("git config alias.x '!true' && touch .git/hooks/pre-commit")
        assert (up.root / ".git/config").read_text() == owners_config
        assert not (up.root / ".git/hooks/pre-commit").exists()

    assert_private_git_writes()
    forbidden = ["touch state/x", "mv state s"]
    forbidden += ["mount -o remount,bind,rw .git/config", "umount .git/config", "unshare -Ur true"]
    assert filter_successful(up.api, *forbidden, "test -w /usr") == []
    shutil.copy(up.root / ".git/config", up.root / "draft")
    (up.root / "draft").replace(up.root / ".git/config")
    assert filter_successful(up.api, *forbidden) == []
    assert_private_git_writes()
    up.api.run("mkdir ../c; touch ../c/planted ../planted")
    assert not any((module_harness.directory / name).exists() for name in ("planted", "c/planted"))
    assert ".git/commondir" in up.api.run("echo .. > .git/commondir")["stderr"]
    assert not (up.root / ".git/commondir").exists()


def test_a_command_reaches_neither_the_gateway_nor_the_worker_nor_another_command(up):
    other = up.api.start("touch ready; until [ -e go ]; do sleep 0.01; done", detached=True)
    wait_until((up.root / "ready").exists)
    assert filter_successful(up.api, f": </dev/tcp/127.0.0.1/{up.port}", f"kill -0 {up.pid}") == []
    assert up.api.run_for_stdout(
        "set -- /proc/[0-9]*; echo $#; grep CapEff /proc/$$/status"
    ).split() == [
        "2",
        "CapEff:",
        "0" * 16,
    ]
    up.api.run_for_stdout("touch go")
    assert up.api.wait_until_finished(other)["result"]["exitCode"] == 0
