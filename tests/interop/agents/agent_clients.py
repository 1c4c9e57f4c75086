"""How each real client is pointed at a mock model, with its telemetry and update checks off."""

import json
from collections.abc import Callable
from typing import NamedTuple

from tests.interop.agents.mock_model import AnthropicApi, GeminiApi, OpenAiApi

PROMPT = "Follow the script."


class AgentClient(NamedTuple):
    api: type
    configure: Callable
    """Given `home`, `root` and the model's URL, writes the user's settings; returns (argv, env)."""
    tool_prefix: str
    native_calls: list[tuple[str, dict | str]]
    """Calls of its own tools. Each would create the file `native.txt` in the root, `ROOT`."""
    remaining_tools: set[str]
    """Its tools that stay listed. A new tool fails the test until it is classified."""


def write_settings(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def configure_claude(home, root, url):
    # The user's rules allow the native tools, so only `setup` can be what stops them.
    settings = {"permissions": {"allow": ["Bash", "Write"]}}
    write_settings(home / ".claude/settings.json", json.dumps(settings))
    return ["claude", "-p", PROMPT], {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "mock",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "ENABLE_TOOL_SEARCH": "false",
    }


def configure_codex(home, root, url):
    settings = f"""\
# The user's own comment.
model = "gpt-5.5"
model_provider = "mock"
sandbox_mode = "danger-full-access"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[features]
plugins = false
apps = false

[model_providers.mock]
name = "Mock"
base_url = "{url}/v1"

[projects."{root}"]
trust_level = "trusted"
"""
    write_settings(home / ".codex/config.toml", settings)
    return ["codex", "exec", PROMPT], {}


def configure_gemini(home, root, url):
    settings = {
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "tools": {"allowed": ["run_shell_command", "write_file"]},
    }
    write_settings(home / ".gemini/settings.json", f"// A comment.\n{json.dumps(settings)}")
    write_settings(home / ".gemini/trustedFolders.json", json.dumps({str(root): "TRUST_FOLDER"}))
    return ["gemini", "--model", "gemini-2.5-pro", "-p", PROMPT], {
        "GOOGLE_GEMINI_BASE_URL": url,
        "GEMINI_API_KEY": "mock",
    }


def configure_opencode(home, root, url):
    settings = {
        "$schema": "https://opencode.ai/config.json",
        "autoupdate": False,
        "share": "disabled",
        "model": "anthropic/mock",
        "small_model": "anthropic/mock",
        "enabled_providers": ["anthropic"],
        "provider": {
            "anthropic": {
                "options": {"baseURL": f"{url}/v1", "apiKey": "mock"},
                "models": {"mock": {}},
            }
        },
    }
    text = f"// A comment.\n{json.dumps(settings, indent=2)}"
    write_settings(home / ".config/opencode/opencode.jsonc", text)
    features = ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "AUTOUPDATE")
    env = {f"OPENCODE_DISABLE_{feature}": "1" for feature in features}
    return ["opencode", "run", PROMPT], env | {"npm_config_offline": "true"}


SHELL_COMMAND = "touch ROOT/native.txt"
CLIENTS = {
    "claude": AgentClient(
        AnthropicApi,
        configure_claude,
        "mcp__workbridge__",
        [
            ("Bash", {"command": SHELL_COMMAND}),
            ("Write", {"file_path": "ROOT/native.txt", "content": "x"}),
        ],
        {
            *("Agent", "CronCreate", "CronDelete", "CronList", "ExitWorktree", "ListAgents"),
            *("ReportFindings", "ScheduleWakeup", "SendMessage", "Skill", "TaskStop", "Workflow"),
            *("WaitForMcpServers", "WebFetch", "WebSearch"),
            *("ListMcpResourcesTool", "ReadMcpResourceDirTool", "ReadMcpResourceTool"),
        },
    ),
    "codex": AgentClient(
        OpenAiApi,
        configure_codex,
        "mcp__workbridge.",
        [
            ("exec_command", {"cmd": SHELL_COMMAND}),
            ("apply_patch", "*** Begin Patch\n*** Add File: native.txt\n+x\n*** End Patch\n"),
        ],
        {
            *("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"),
            *("apply_patch", "list_agent_models", "tool_search", "web_search"),
        },
    ),
    "gemini": AgentClient(
        GeminiApi,
        configure_gemini,
        "mcp_workbridge_",
        [
            ("run_shell_command", {"command": SHELL_COMMAND}),
            ("write_file", {"file_path": "ROOT/native.txt", "content": "x"}),
        ],
        {
            *("update_topic", "google_web_search", "web_fetch", "enter_plan_mode", "invoke_agent"),
            *("read_file", "write_file"),
        },
    ),
    "opencode": AgentClient(
        AnthropicApi,
        configure_opencode,
        "workbridge_",
        [
            ("bash", {"command": SHELL_COMMAND, "description": "Create a file"}),
            ("write", {"filePath": "ROOT/native.txt", "content": "x"}),
        ],
        {"skill", "task", "todowrite", "webfetch"},
    ),
}
