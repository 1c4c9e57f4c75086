"""A private sshd on loopback, with its own keys and OpenSSH's default ciphers."""

import os
import subprocess
from contextlib import contextmanager

from tests.harness.daemons import reserve_port
from tests.harness.waiting import wait_until

SSHD = "/usr/sbin/sshd"


@contextmanager
def run_sshd(directory):
    """Yield the options with which `ssh` and `scp` log in to it as the host `bench`."""
    directory.mkdir()
    key, port = directory / "key", reserve_port()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    public_key = key.with_suffix(".pub")
    (directory / "known_hosts").write_text(f"[127.0.0.1]:{port} {public_key.read_text()}")
    (directory / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {key}\nAuthorizedKeysFile {public_key}\n"
        f"PidFile {directory}/pid\nStrictModes no\nAuthenticationMethods publickey\n"
        "Subsystem sftp internal-sftp\n"
    )
    (directory / "ssh_config").write_text(
        f"HostName 127.0.0.1\nPort {port}\nIdentityFile {key}\nIdentitiesOnly yes\n"
        f"IdentityAgent none\nUserKnownHostsFile {directory}/known_hosts\nBatchMode yes\n"
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # for its privilege separation
    with subprocess.Popen([SSHD, "-D", "-q", "-f", directory / "sshd_config"]) as server:
        try:
            wait_until((directory / "pid").exists, "sshd to listen")
            yield ["-F", directory / "ssh_config"]
        finally:
            server.terminate()
