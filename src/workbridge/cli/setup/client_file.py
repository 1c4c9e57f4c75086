"""One settings file of a client: applies settings to its text, and reverts them."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from workbridge.cli.setup import json_text, toml_text
from workbridge.cli.setup.plan import SERVER_NAME, ClientSetting, KeyPath
from workbridge.disk import overwrite_file
from workbridge.state import SetupError
from workbridge.text_input import read_text_file

_BOM = "\ufeff"
_MISSING: Any = object()


class AppliedEdit(Struct, frozen=True, omit_defaults=True):
    """An edit that `--remove` reverts. `create` made the empty table or list `value`."""

    action: Literal["create", "add", "replace", "append"]
    keys: KeyPath
    value: Any
    previous_value: Any = None

    def is_needed_by(self, setting: ClientSetting) -> bool:
        if self.action == "append":
            return (self.keys, self.value) == (setting.keys, setting.value)
        return self.keys == setting.keys[: len(self.keys)]


class FileRecord(Struct, omit_defaults=True):
    """What earlier runs did to a file."""

    edits: list[AppliedEdit] = []
    was_created: bool = False
    written_digest: str | None = None
    original_text: str | None = None
    """Kept only if reverting `edits` would not restore the layout, since it may hold secrets."""


class ClientFile:
    """A copy of the JSON or TOML file `path`. Edits reach the disk only with `save`.

    `messages` describes them. It never has a previous value, which may be a secret. Invalid
    syntax raises `ValueError`.
    """

    def __init__(self, path: Path, record: FileRecord | None) -> None:
        self.path = path
        self._format = toml_text if path.suffix == ".toml" else json_text
        self._saved_content = self._read_content()
        self.record = record or FileRecord(was_created=self._saved_content is None)
        content = self._saved_content or ""
        self._bom = _BOM * content.startswith(_BOM)
        self._text = content.removeprefix(_BOM)
        self._should_delete = False
        self.messages: list[str] = []
        self._check_type((), self._get_value(()), dict)

    def apply_settings(self, settings: Sequence[ClientSetting]) -> None:
        """Apply `settings`, and revert the earlier edits that they do not need."""
        original_text = self._compute_original_text()
        edits = self.record.edits
        self.record.edits = [edit for edit in edits if any(map(edit.is_needed_by, settings))]
        self._revert_edits([edit for edit in edits if edit not in self.record.edits])
        for setting in settings:
            self._apply_setting(setting)
        if not settings:
            self._text = original_text
            self._should_delete = self.record.was_created and original_text.strip() in ("", "{}")
        self.record.original_text = None
        self.record.written_digest = _hash_text(self._text)
        if self._compute_original_text() != original_text:
            self.record.original_text = original_text

    def save(self) -> None:
        if not self.messages:
            return
        if self._read_content() != self._saved_content:
            raise SetupError(f"Another program has just changed {self.path}. Try again.")
        if self._should_delete:
            self.path.resolve().unlink(missing_ok=True)
        else:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            overwrite_file(self.path, (self._bom + self._text).encode())

    def _read_content(self) -> str | None:
        try:
            read_text_file(self.path)  # names the cause if it is not UTF-8
            return self.path.read_bytes().decode()
        except FileNotFoundError:
            return None

    def _compute_original_text(self) -> str:
        """Return the text without any recorded edit."""
        record, text, messages = self.record, self._text, self.messages
        if record.original_text is not None and record.written_digest == _hash_text(text):
            return record.original_text
        self.messages = []
        self._revert_edits(record.edits)
        original_text, self._text, self.messages = self._text, text, messages
        return original_text

    def _apply_setting(self, setting: ClientSetting) -> None:
        keys, value = setting.keys, setting.value
        for length in range(1, len(keys)):
            self._ensure_container(keys[:length], {})
        if setting.is_list_item:
            self._ensure_container(keys, [])
            if value in self._get_value(keys):
                return
            self._text = self._format.append_item(self._text, keys, value)
            edit = AppliedEdit("append", keys, value)
        else:
            if (previous_value := self._get_value(keys)) == value:
                return
            self._text = self._format.set_value(self._text, keys, value)
            edit = (
                AppliedEdit("add", keys, value)
                if previous_value is _MISSING
                else AppliedEdit("replace", keys, value, previous_value)
            )
        self.record.edits.append(edit)
        self._report(edit.action, keys, value)

    def _ensure_container(self, keys: KeyPath, empty_value: Any) -> None:
        if (value := self._get_value(keys)) is _MISSING:
            self._text = self._format.set_value(self._text, keys, empty_value)
            self.record.edits.append(AppliedEdit("create", keys, empty_value))
            return
        self._check_type(keys, value, type(empty_value))
        if keys[-1] == SERVER_NAME and ("url" in value or "httpUrl" in value):
            raise SetupError(
                f"`{'.'.join(keys)}` in {self.path} is a remote server. Rename or delete it "
                "first. Nothing was changed."
            )

    def _revert_edits(self, edits: Sequence[AppliedEdit]) -> None:
        for edit in reversed(edits):
            keys, value = edit.keys, self._get_value(edit.keys)
            if value is _MISSING:
                continue
            if edit.action == "append":
                if isinstance(value, list) and edit.value in value:
                    index = value.index(edit.value)
                    self._text = self._format.delete_child(self._text, keys, index)
                    self._report("remove", keys, edit.value)
            elif value == edit.value and edit.action == "replace":
                self._text = self._format.set_value(self._text, keys, edit.previous_value)
                self._report("restore", keys)
            # What the user added to the server's entry would be invalid without the rest.
            elif value == edit.value or (edit.action, keys[-1]) == ("create", SERVER_NAME):
                self._text = self._format.delete_child(self._text, keys[:-1], keys[-1])
                if edit.action != "create" or value:
                    self._report("remove", keys)
            elif edit.action != "create" and SERVER_NAME not in keys:
                self._report("keep your later value of", keys)

    def _get_value(self, keys: KeyPath) -> Any:
        value = self._format.parse_document(self._text)
        for key in keys:
            value = value.get(key, _MISSING) if isinstance(value, dict) else _MISSING
        return value

    def _check_type(self, keys: KeyPath, value: object, expected_type: type) -> None:
        if not isinstance(value, expected_type):
            subject = f"`{'.'.join(keys)}`" if keys else "The top level"
            type_name = "a list" if expected_type is list else "a table of keys and values"
            raise SetupError(f"{subject} in {self.path} must be {type_name}. Nothing was changed.")

    def _report(self, action: str, keys: KeyPath, value: Any = _MISSING) -> None:
        suffix = "" if value is _MISSING else f": {json.dumps(value, ensure_ascii=False)}"
        self.messages.append(f"{action} {'.'.join(keys)}{suffix}")


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
