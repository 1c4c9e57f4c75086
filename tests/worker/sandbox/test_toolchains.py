"""The owner's toolchains run, and the credentials stored next to them stay hidden."""

INSTALL_SCRIPT = r"""
install_tool() { mkdir -p "${1%/*}"; printf '#!/bin/sh\n%s\n' "$2" > "$1"; chmod +x "$1"; }
nvm=.nvm/versions/node/v22
install_tool $nvm/lib/node_modules/pkg/cli 'echo nvm'; mkdir $nvm/bin $nvm/etc
ln -s ../lib/node_modules/pkg/cli $nvm/bin/from-nvm
install_tool .pyenv/versions/3/bin/real 'echo pyenv'
install_tool .pyenv/shims/from-pyenv 'exec $PYENV_ROOT/versions/3/bin/real'
install_tool .rustup/toolchains/stable/bin/real 'echo rustup'
install_tool .cargo/bin/from-rustup 'exec $RUSTUP_HOME/toolchains/stable/bin/real'
install_tool .local/share/mise/installs/go/1/bin/real 'echo mise'
install_tool .local/share/mise/shims/from-mise 'exec $MISE_DATA_DIR/installs/go/1/bin/real'
install_tool .local/share/pipx/venvs/x/lib/real 'echo pipx'
install_tool .local/share/pipx/venvs/x/bin/x 'exec $(dirname $(realpath $0))/../lib/real'
mkdir .local/bin; ln -s ~/.local/share/pipx/venvs/x/bin/x .local/bin/from-pipx
install_tool .local/share/uv/python/cpython/bin/python 'echo uv'
mkdir -p project/.venv/bin; ln -s ~/.local/share/uv/python/cpython/bin/python project/.venv/bin
install_tool .cache/ms-playwright/chromium-1/chrome 'echo playwright'
echo secret | tee .cargo/credentials.toml $nvm/etc/npmrc .local/share/keyring
"""
PATH_DIRECTORIES = [".nvm/versions/node/v22/bin", ".pyenv/shims", ".cargo/bin", ".local/bin", ""]
PATH_DIRECTORIES += [".local/share/mise/shims", "project/.venv/bin"]
SECRETS = [".cargo/credentials.toml", ".nvm/versions/node/v22/etc/npmrc", ".local/share/keyring"]


def start_worker_with_tools(machine):
    machine.run_script(INSTALL_SCRIPT, machine.home)
    directories = [str(machine.home / directory) for directory in PATH_DIRECTORIES]
    return machine.start_worker({"PATH": ":".join([*directories, machine.environment["PATH"]])})


def test_tools_in_the_owners_home_run_and_credentials_stay_hidden(machine):
    worker = start_worker_with_tools(machine)
    stdout = worker.get_output(
        "from-nvm; from-pyenv; from-rustup; from-mise; from-pipx; .venv/bin/python\n"
        "~/.cache/ms-playwright/chromium-1/chrome; mkdir ~/.cache/ms-playwright/firefox-2"
    )
    assert stdout.split() == ["nvm", "pyenv", "rustup", "mise", "pipx", "uv", "playwright"]
    read_commands = [f"cat {machine.home / secret}" for secret in SECRETS]
    assert worker.filter_successful(*read_commands, "touch ~/.cargo/bin/from-rustup") == []


def test_a_command_cannot_widen_the_next_sandbox_through_a_path_directory(own_machine):
    own_machine.run_script(
        "mkdir -p .ssh bin; echo secret > .ssh/key; chmod +x .ssh/key", own_machine.home
    )
    worker, ssh = start_worker_with_tools(own_machine), own_machine.home / ".ssh"
    for create_symlink in (
        f"ln -s {ssh}/key .venv/bin/key",
        f"rm -r .venv/bin; ln -s {ssh} .venv/bin",
    ):
        worker.get_output(create_symlink)
        worker.wait_for_result(worker.send_request("discard"))
        assert worker.filter_successful(f"cat {ssh}/key") == []


def test_multiprocessing_and_terminals_work(machine):
    script = (
        "import multiprocessing, os, pty, pwd\n"
        "with multiprocessing.Pool(2) as pool: print(pool.map(abs, [-1, -2]))\n"
        "print(os.isatty(pty.openpty()[1]), pwd.getpwuid(os.getuid()).pw_dir == os.getenv('HOME'))"
    )
    assert machine.start_worker().get_output(f'python3 -c "{script}"') == "[1, 2]\nTrue True\n"
