"""Commands get the owner's tool settings and variables, without credentials."""

import os

import pytest

from workbridge.worker.sandbox.host.redaction import redact_file

INSTALL_SCRIPT = r"""
write() { mkdir -p "${1%/*}"; printf '%b\n' "$2" > "$1"; chmod "${3:-644}" "$1"; }
write tool/bin/tool '#!/bin/sh\ncat ~/tool/conf/settings.xml' 755
write tool/bin/.token hunter2 600; write tool/share/tool/login hunter2 600
write tool/conf/settings.xml '<url>kept</url><password>hunter2</password>'
write .goenv/shims/go '#!/bin/sh\nexec ~/.goenv/versions/$(cat ~/.goenv/version)/bin/go' 755
write .goenv/version 1; write .goenv/versions/1/bin/go '#!/bin/sh\necho goenv' 755
write conda/conda-meta/history base; write conda/envs/ml/conda-meta/history ml
write conda/envs/ml/etc/data conda; mkdir conda/envs/ml/bin
write .local/bin/script '#!/bin/sh\ncat ~/.local/lib/python3.15/site-packages/module.py' 755
write .local/lib/python3.15/site-packages/module.py user-site
write ./.npmrc 'registry=https://npm.example/\n//npm.example/:_authToken=hunter2'
write .config/pip/pip.conf '[global]\nindex-url = https://me:hunter2@pypi.example/simple'
mkdir -p project/.direnv/python-3 data
"""


def start_worker_with_tools(machine, **variables):
    directories = ["tool/bin", ".goenv/shims", "conda/envs/ml/bin", ".local/bin"]
    search_path = [*(str(machine.home / name) for name in directories), machine.environment["PATH"]]
    return machine.start_worker({"PATH": ":".join(search_path), **variables})


def test_tools_run_with_their_settings_and_without_their_credentials(machine):
    machine.run_script(INSTALL_SCRIPT, machine.home)
    worker = start_worker_with_tools(
        machine,
        CONDA_PREFIX=str(machine.home / "conda/envs/ml"),
        VIRTUAL_ENV=str(machine.root / ".direnv/python-3"),
        PYTHONPATH="src",
        DEPLOY_KEY="hunter2",
        LC_ALL="xx_XX.UTF-8",
    )
    stdout = worker.get_output(
        "tool; go; script; cat $CONDA_PREFIX/etc/data ~/conda/conda-meta/history ~/.npmrc\n"
        "tail -1 ~/.config/pip/pip.conf; echo ${VIRTUAL_ENV#$PWD/} $PYTHONPATH\n"
        "printf é | wc -m; touch ~/.local/bin/new ~/.local/lib/python3.15/site-packages/new.py"
    )
    assert stdout.splitlines() == [
        *("<url>kept</url><password></password>", "goenv", "user-site", "conda", "base"),
        *("registry=https://npm.example/", "index-url = https://pypi.example/simple"),
        *(".direnv/python-3 src", "1"),
    ]
    assert "hunter2" not in worker.run("env; grep -rs hunter ~ /run/home").stdout
    assert os.listdir(machine.home / ".local/bin") == ["script"]


def test_the_owners_later_changes_arrive_and_replace_none_of_a_commands(own_machine):
    own_machine.run_script(INSTALL_SCRIPT, own_machine.home)
    worker = start_worker_with_tools(own_machine, XDG_DATA_HOME=str(own_machine.home / "data"))
    worker.get_output("echo own > ~/.npmrc")
    own_machine.run_script(
        "mkdir -p data/uv/python/cpython; echo new > .config/pip/pip.conf; rm .local/bin/script",
        own_machine.home,
    )
    script = "ls $XDG_DATA_HOME/uv/python; ls ~/.local/bin; cat ~/.npmrc ~/.config/pip/pip.conf"
    assert worker.get_output(script).split() == ["cpython", "own", "new"]


def test_pnpm_keeps_the_owners_store_path_with_private_contents(own_machine):
    store = own_machine.directory / ".pnpm-store"
    own_machine.run_script(
        f"mkdir -p node_modules {store}/v11\n"
        f"echo 'storeDir: {store}/v11' > node_modules/.modules.yaml"
    )
    script = "cd $pnpm_config_store_dir; pwd; ls; touch file"
    assert own_machine.start_worker().get_output(script) == f"{store}\n"
    assert os.listdir(store) == ["v11"]


def test_a_tools_cache_is_writable_where_the_owners_is_read_only(own_machine):
    own_machine.run_script("mkdir -p pnpm/store; touch pnpm/pnpm", own_machine.home)
    search_path = f"{own_machine.home}/pnpm:{own_machine.environment['PATH']}"
    worker = own_machine.start_worker({"PATH": search_path, "CARGO_HOME": "/usr/share"})
    script = "mkdir ~/pnpm/store; ls ~/pnpm; echo ${CARGO_HOME-unset}"
    assert worker.get_output(script).split() == ["pnpm", "store", "unset"]


def test_a_restart_deletes_old_temporary_files_and_keeps_home(own_machine):
    worker = own_machine.start_worker()
    worker.get_output(
        "mkdir /tmp/used; touch /tmp/used/new; touch -d '40 days ago' /tmp/{left,used} ~/kept"
    )
    worker.close()
    script = "find /tmp/left /tmp/used ~/kept -printf '%f '"
    assert own_machine.start_worker().run(script).stdout == "used new kept "


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (".yarnrc", 'registry "kept"\n"//host/:_authToken" "hunter2"\n'),
        (".yarnrc.yml", "scope:\n  npmAuthToken: |\n    hunter2\n  server: kept\n"),
        (".condarc", "channels:\n  - https://host/t/hunter2/kept\n"),
        ("pip.conf", "index-url = https://host/kept?access=hunter2\n"),
        (
            "config.toml",
            '[tools]\nkept = "1" # hunter2\ntoken = """\nhunter2"""\n[env]\nA = "hunter2"',
        ),
        (
            "settings.xml",
            "<servers>\n<value>hunter2</value></servers><url>kept</url><servers></servers>",
        ),
        ("auth.json", '{"apiKey": "hunter2", "url": "kept"}'),
    ],
)
def test_redaction_removes_credentials_and_keeps_settings(name, content):
    redacted = redact_file(name, content.encode())
    assert b"kept" in redacted and b"hunter2" not in redacted
