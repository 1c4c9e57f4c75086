"""`workbridge doctor` detects misconfiguration and prints the fix."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.harness.daemons import reserve_port


def run_doctor(harness, *arguments, **options):
    """Return the verdict and the text of every finding, by topic."""
    process = harness.run_cli(
        "doctor", "--json", *arguments, **{"cwd": harness.create_repository()} | options
    )
    findings = json.loads(process.stdout)["findings"]
    assert process.returncode == any(finding["verdict"] == "failed" for finding in findings), (
        process.stderr
    )
    return {finding["topic"]: (finding["verdict"], finding["text"]) for finding in findings}


def test_working_machine_passes_and_its_running_worker_is_unaffected(harness):
    gateway = harness.start_gateway()
    state = harness.pair(gateway)
    worker = harness.start_worker(state)
    running = gateway.api.start("until [ -e go ]; do sleep 0.01; done")
    home = harness.directory / "home"
    home.mkdir()
    (home / ".gitconfig").write_text("[user]\nname = The Owner\nemail = owner@example.com")
    flags = ["--max-memory-mb=500", "--allow-domain=example.com"]
    findings = run_doctor(harness, *flags, state=state, env={"HOME": home})
    for topic in "git", "bubblewrap", "user namespaces", "command", "link", "clock":
        assert findings[topic][0] == "ok", findings
    assert "The Owner <owner@example.com>" in findings["workspace repo"][1]
    assert str(state) in findings["files in repo"][1].partition("hidden:")[2]
    assert "500 MiB" in findings["limits"][1] and "example.com" in findings["network"][1]
    (worker.root / "go").touch()
    assert gateway.api.wait_until_finished(running)["result"]["exitCode"] == 0
    assert "gateway_lost" not in worker.log


def test_missing_programs_and_apparmor_are_reported_with_fixes(harness):
    bin_directory = harness.directory / "bin"
    bin_directory.mkdir()
    findings = run_doctor(harness, env={"PATH": bin_directory})
    assert findings["git"][0] == findings["bubblewrap"][0] == "failed"
    assert "apt install bubblewrap" in findings["bubblewrap"][1]
    failing_script = "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1"
    (bin_directory / "bwrap").write_text(failing_script)
    (bin_directory / "bwrap").chmod(0o755)
    process = harness.run_cli(
        "doctor", cwd=harness.create_repository(), env={"PATH": bin_directory}
    )
    assert process.returncode == 1
    assert f"\nprofile workbridge-bwrap {bin_directory}/bwrap flags=(unconfined)" in process.stdout
    assert "\nEOF\n" in process.stdout


def test_a_git_directory_that_commands_cannot_reach_is_a_failure(harness):
    root = harness.create_repository()
    shutil.move(root / ".git", harness.directory / "elsewhere")
    (root / ".git").write_text(f"gitdir: {harness.directory}/elsewhere")
    verdict, text = run_doctor(harness)["workspace repo"]
    assert verdict == "failed" and "--allow-write" in text
    assert (
        run_doctor(harness, "--allow-write", harness.directory / "elsewhere")["workspace repo"][0]
        != "failed"
    )


def test_ignored_settings_are_named_without_their_values(harness):
    names = ["WORKER_TOKEN", "WORKER_DIR", "WORKER_ID"]
    env = {f"LIBRECHAT_CODE_{name}": "hunter2" if "TOKEN" in name else "x" for name in names}
    stdout = harness.run_cli(
        "doctor", "--sandbox=none", cwd=harness.create_repository(), env=env
    ).stdout
    assert "LIBRECHAT_CODE_WORKER_TOKEN is ignored" in stdout and "use --worker-dir" in stdout
    assert "WORKER_ID is ignored" not in stdout and "hunter2" not in stdout
    assert "Drop `--sandbox none`" in stdout


class SkewedProxyWithoutWebSockets(BaseHTTPRequestHandler):
    def date_time_string(self, timestamp=None):
        return "Sat, 01 Jan 2000 00:00:00 GMT"

    def do_GET(self):
        self.send_error(400)


def test_unreachable_gateway_clock_skew_and_bad_proxy_are_reported(harness):
    port = reserve_port()
    gateway = harness.start_gateway(port=port)
    state = harness.pair(gateway)
    gateway.kill()
    verdict, text = run_doctor(harness, state=state)["link"]
    assert verdict == "failed" and gateway.url in text
    with HTTPServer(("127.0.0.1", port), SkewedProxyWithoutWebSockets) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        findings = run_doctor(harness, state=state)
        server.shutdown()
    assert findings["link"][0] == "failed" and "Upgrade" in findings["link"][1]
    assert findings["clock"][0] == "warning" and "ahead of" in findings["clock"][1]
