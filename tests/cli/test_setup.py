"""`workbridge setup` keeps a client's other settings. tests/interop/agents runs the clients."""

import json
import sys
import tomllib

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from workbridge.cli.setup import json_text
from workbridge.cli.setup.command import CLIENT_NAMES, setup
from workbridge.state import SetupError

JSON_SAMPLES = [
    "",
    "// only a comment",
    "{\n}\n",
    '{"theme":"dark","permissions":{"deny":["Bash"]}}',
    '{\n\t// URL: "http://x" }\n\t"theme": "a // b", /* why */\n\t"mcpServers": {}, // last\n}\n',
    '\ufeff{\r\n    "permissions": {\r\n        "deny": [\r\n            "WebFetch" // é\r\n'
    '        ]\r\n    },\r\n    "permission": {"bash": {"git *": "allow" /* safe */}}\r\n}',
]
TOML_SAMPLES = [
    "",
    'model = "x"  # no final newline',
    '\ufeff# é\r\nsandbox_mode = "workspace-write" # why\r\n\r\n[features]\r\nother = true\r\n',
    '[mcp_servers.a]\ncommand = "a"\n\n[tui]\nx = 1\n\n# about b\n[mcp_servers.b]\ncommand = "b"\n',
    'features.other = true\nmcp_servers.a.command = "a"\nmodel = "x"\n',
    'mcp_servers = { a = { command = "a" } }\nfeatures = { shell_tool = true }\n',
]


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    (home / "project").mkdir(parents=True)
    monkeypatch.chdir(home / "project")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("WORKBRIDGE_STATE_DIR", str(tmp_path / "state"))
    for name in ("XDG_CONFIG_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"):
        monkeypatch.delenv(name, raising=False)
    return home


def run_setup(*arguments):
    result = CliRunner().invoke(setup, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize("scope", [(), ("--project",)])
@pytest.mark.parametrize("client", CLIENT_NAMES)
def test_dry_run_setup_repeat_and_remove(home, client, scope):
    preview = run_setup(client, *scope, "--dry-run")
    assert read_files(home.parent) == {}
    output = run_setup(client, *scope)
    assert output.startswith(preview.replace("Would change", "Changed"))
    assert "Still on, outside the sandbox" in output
    files = read_files(home)
    assert all(f"Changed {path}:" in output for path in files)
    assert {path.is_relative_to(home / "project") for path in files} == {bool(scope)}
    assert "Nothing to change" in run_setup(client, *scope)
    assert "Would change" in run_setup(client, *scope, "--remove", "--dry-run")
    assert read_files(home) == files
    run_setup(client, *scope, "--remove")
    assert read_files(home.parent) == {}
    assert "Nothing to remove" in run_setup(client, *scope, "--remove")


@pytest.mark.parametrize(
    ("client", "name", "text"),
    [("codex", ".codex/config.toml", text) for text in TOML_SAMPLES]
    + [
        (client, name, text)
        for text in JSON_SAMPLES
        for client, name in [
            ("claude", ".claude/settings.json"),
            ("gemini", ".gemini/settings.json"),
            ("opencode", ".config/opencode/opencode.jsonc"),
        ]
    ],
)
def test_layout_and_comments_survive(home, client, name, text):
    path = write_file(home / name, text)
    run_setup(client)
    edited_text = path.read_bytes().decode()
    for fragment in ("\ufeff", "// only a comment", "/* why */", "// last", "// é", "# why", "# a"):
        assert (fragment in edited_text) == (fragment in text)
    if "\r\n" in text:
        assert edited_text.count("\n") == edited_text.count("\r\n")
    if client == "codex":
        original, edited = (tomllib.loads(item.lstrip("\ufeff")) for item in (text, edited_text))
        assert edited["mcp_servers"].pop("workbridge")["command"] == sys.executable
        assert edited["mcp_servers"] == original.get("mcp_servers", {})
        assert edited["features"] == original.get("features", {}) | {
            "shell_tool": False,
            "view_image": False,
        }
        assert (edited["sandbox_mode"], edited.get("model")) == ("read-only", original.get("model"))
    assert "Nothing to change" in run_setup(client)
    assert path.read_bytes().decode() == edited_text
    run_setup(client, "--remove")
    assert path.read_bytes().decode() == text


def test_remove_keeps_later_edits_and_rules_that_the_user_had(home):
    path = write_file(home / ".claude/settings.json", '{"permissions": {"deny": ["Bash"]}}')
    run_setup("claude")
    document = json.loads(path.read_text())
    document["permissions"]["allow"].append("WebFetch")
    path.write_text(json.dumps(document | {"model": "x"}, indent=2))
    servers = json.loads((home / ".claude.json").read_text())
    servers["mcpServers"]["workbridge"]["timeout"] = 1
    (home / ".claude.json").write_text(json.dumps(servers | {"numStartups": 1}))
    assert "Nothing to change" in run_setup("claude")
    run_setup("claude", "--remove")
    expected = {"permissions": {"deny": ["Bash"], "allow": ["WebFetch"]}, "model": "x"}
    assert json.loads(path.read_text()) == expected
    assert json.loads((home / ".claude.json").read_text()) == {"numStartups": 1}


def test_remove_restores_replaced_values_unless_the_user_changed_them(home):
    text = 'sandbox_mode = "workspace-write"\n[mcp_servers.workbridge]\ncommand = "SECRET"\n'
    path = write_file(home / ".codex/config.toml", text)
    assert "SECRET" not in run_setup("codex")
    path.write_text(path.read_text().replace('"read-only"', '"danger-full-access"'))
    assert "keep your later value of sandbox_mode" in run_setup("codex", "--remove")
    assert tomllib.loads(path.read_text()) == {
        "sandbox_mode": "danger-full-access",
        "mcp_servers": {"workbridge": {"command": "SECRET"}},
    }


def test_a_run_with_other_arguments_replaces_the_earlier_one(home):
    run_setup("gemini")
    output = run_setup("gemini", "api=.", "--keep-native", "--up-flags", "--allow-registries")
    assert "all of the client's own tools" in output
    ((path, content),) = read_files(home).items()
    arguments = json.loads(content)["mcpServers"]["workbridge"]["args"]
    assert arguments[-2:] == ["--up-flags=--allow-registries", f"api={home}/project"]
    run_setup("gemini", "--remove")
    assert not path.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1\n"b": 2}', "line 2 column 1"),
        (b"[]", "top level"),
        (b'{"permissions": {"deny": "Bash"}}', "`permissions.deny` .* must be a list"),
        ("{}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_invalid_file_prevents_every_change(home, content, message):
    path = write_file(home / ".claude/settings.json", "")
    path.write_bytes(content)
    with pytest.raises(SetupError, match=message):
        run_setup("claude")
    assert read_files(home.parent) == {path: content}


@pytest.mark.parametrize("names", [("*", "bash"), ("bash", "*")])
def test_an_opencode_rule_that_overrides_ours_is_reported(home, names):
    text = json.dumps({"permission": dict.fromkeys(names, "allow")})
    write_file(home / ".config/opencode/opencode.json", text)
    assert ('Move "*" to the top' in run_setup("opencode")) == (names[-1] == "*")


def test_a_link_is_followed_in_the_home_directory_but_not_out_of_a_project(home):
    target = write_file(home / "dotfiles/mcp.json", "{}")
    target.chmod(0o640)
    for directory in (home, home / "project"):
        (directory / ".cursor").mkdir()
        (directory / ".cursor/mcp.json").symlink_to(target)
    with pytest.raises(SetupError, match="links to outside"):
        run_setup("cursor", "--project")
    run_setup("cursor")
    assert "${workspaceFolder}" in target.read_text()
    assert target.stat().st_mode & 0o777 == 0o640


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text('a"/*\\,}é', max_size=4),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text("a/"), values),
    max_leaves=5,
)


@settings(max_examples=60)
@given(
    st.dictionaries(st.text("abc", max_size=2), JSON_VALUES),
    st.sampled_from([None, 0, 2, "\t"]),
    st.sampled_from(["\n", " // ,}\n", " /* ] */\r\n"]),
)
def test_json_edits_agree_with_dictionary_edits(document, indent, line_ending):
    text = json.dumps(document, indent=indent).replace("\n", line_ending)
    edited_text = json_text.set_value(text, ("new",), [1])
    assert json_text.parse_document(edited_text) == document | {"new": [1]}
    assert json_text.delete_child(edited_text, (), "new") == text
    for key in document:
        expected = {name: value for name, value in document.items() if name != key}
        assert json_text.parse_document(json_text.delete_child(text, (), key)) == expected
