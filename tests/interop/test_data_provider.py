"""Checks Workbridge against LibreChat's real schema and constants."""

import json

import pytest
import yaml

from tests.end_to_end.librechat.test_end_to_end import WORKER, build_setup_commands

pytestmark = pytest.mark.interop

PARSE_CONFIG_EXPRESSION = (
    "librechat.configSchema.strict().safeParse({version: '1.3.17', ...yaml.load(input)})"
)


def generate_yaml(harness, *flags):
    result = harness.run_cli("librechat-config", "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["yaml"]


def contains_all_values(parsed, written):
    """Return whether `parsed` includes all of `written`.

    The schema adds defaults and silently drops unknown keys, so equality cannot be used.
    """
    if isinstance(written, dict):
        return all(
            key in parsed and contains_all_values(parsed[key], value)
            for key, value in written.items()
        )
    if isinstance(written, list):
        return len(parsed) == len(written) and all(
            map(contains_all_values, parsed, written, strict=False)
        )
    return parsed == written


@pytest.mark.parametrize(
    "flags",
    [(), ("--url", "https://code.example.com", "--worker-id", "1.0")],
    ids=["local", "remote"],
)
def test_librechat_accepts_the_printed_yaml_and_keeps_every_key(harness, data_provider, flags):
    yaml_text = generate_yaml(harness, "--librechat-features", "0.8.8", *flags)
    parse_result = data_provider(PARSE_CONFIG_EXPRESSION, yaml_text)
    assert parse_result["success"], parse_result
    assert contains_all_values(parse_result["data"], yaml.safe_load(yaml_text))
    defaults = data_provider("librechat.defaultAgentCapabilities")
    assert set(defaults) < set(parse_result["data"]["endpoints"]["agents"]["capabilities"])


def test_the_printed_permissions_offer_every_approval_mode(harness, data_provider):
    config = yaml.safe_load(generate_yaml(harness))
    (environment,) = config["endpoints"]["agents"]["statefulCodeSessions"]["environments"]
    expression = """librechat.getAllowedCodeApprovalModes({
        environment: "attached", configSchema: input,
        allowedModes: librechat.CODE_APPROVAL_MODES})"""
    schema = environment["configSchema"]
    assert data_provider(expression, schema) == ["ask", "acceptEdits", "fullAccess"]
    assert data_provider(expression, {"limits": schema["limits"]}) == ["ask"]


def test_the_newest_yaml_differs_only_in_what_this_release_rejects(harness, data_provider):
    parse_result = data_provider(PARSE_CONFIG_EXPRESSION, generate_yaml(harness))
    assert [issue["keys"] for issue in parse_result["error"]["issues"]] == [["admission"]]


def test_the_end_to_end_setup_commands_match_those_that_librechat_displays(data_provider):
    pairing = {"endpoint": "https://code.example.com/v1", "code": "c" * 32, "workerId": WORKER}
    options = "{allowWorkspaceWrites: true, allowWorkspaceCommands: true}"
    displayed = data_provider(
        f"librechat.createCodeWorkerSetupCommand(input, 'posix', {options})", pairing
    )
    assert tuple(displayed.split("\n")) == build_setup_commands(
        pairing["endpoint"], pairing["code"]
    )


def test_librechat_knows_every_name_in_the_default_status(harness, data_provider):
    (harness.create_repository() / "AGENTS.md").write_text("Be brief.\n")
    status = harness.start_up().admin.get("/bridge/workers/local/status").expect_json()
    tools = status["capabilities"]["workspaceTools"]
    assert set(tools["operations"]) == set(data_provider("librechat.CODE_WORKSPACE_OPERATIONS"))
    (snapshot,) = tools["workspaces"][0]["instructions"]
    assert data_provider("librechat.isRepositoryInstructionDescriptor(input)", snapshot)
    max_timeout_ms = data_provider("librechat.CODE_ENVIRONMENT_COMMAND_TIMEOUT_HARD_MAX_MS")
    assert status["maxCommandTimeoutMs"] == max_timeout_ms
