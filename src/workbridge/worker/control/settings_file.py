"""Reads the worker's tables of the settings file, and edits them without losing any comment."""

from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Struct
lazy import tomlkit

from workbridge import settings
from workbridge.disk import overwrite_file
from workbridge.settings import define_setting
from workbridge.state import SetupError
from workbridge.worker.settings import WORKSPACE_SETTING_NAMES, WorkerSettings


class WorkspaceTable(Struct, frozen=True, kw_only=True):
    """The keys of a `[workspace.ID]` table besides those of `WORKSPACE_SETTING_NAMES`."""

    directory: Annotated[
        str | None,
        define_setting("The table applies only if the workspace is this directory", metavar="DIR"),
    ] = None
    served_by: Annotated[
        tuple[str, ...], define_setting("The ids of the workers that serve `directory`")
    ] = ()
    read_only: Annotated[bool, define_setting("Refuse writes and commands")] = False


_WORKER_SETTINGS = settings.list_settings(WorkerSettings)
_TABLE_SETTINGS = settings.list_settings(WorkspaceTable) | {
    name: _WORKER_SETTINGS[name] for name in WORKSPACE_SETTING_NAMES
}


class SettingsFile:
    """A copy of the file at `path`. Edits reach the disk only with `save`.

    A `scope` is the id of a `[workspace.ID]` table, or None for `[worker]`. Methods raise
    `SetupError`.
    """

    def __init__(self, path: Path, *, is_required: bool) -> None:
        self.path = path
        self._is_required = is_required
        self._original_text = self._text = self._read_text()
        self._parse()

    @property
    def is_modified(self) -> bool:
        return self._text != self._original_text

    def get_values(self, scope: str | None) -> dict[str, Any]:
        """Return the validated values of `scope` by field name, with absolute paths."""
        return self._values.get(scope, {})

    def list_workspace_ids(self) -> list[str]:
        return [scope for scope in self._values if scope is not None]

    def has_table_for(self, workspace_id: str, root: Path) -> bool:
        """False if the table of `workspace_id` belongs to a directory other than `root`."""
        directory = self.get_values(workspace_id).get("directory")
        return directory is None or Path(directory).resolve() == root

    def bind_table(self, workspace_id: str, root: Path) -> None:
        """Record `root` in the table, so that it never applies to a directory of the same name."""
        directory = self.get_values(workspace_id).get("directory")
        if not self.has_table_for(workspace_id, root):
            raise SetupError(
                f"[workspace.{workspace_id}] in {self.path} belongs to {directory}. Serve {root} "
                "under another id, as ID=DIR, or use --once."
            )
        if directory is None:
            self._edit_table(workspace_id, lambda table: table.update(directory=str(root)))

    def add_entry(self, scope: str | None, name: str, value: str | int) -> None:
        """Append `value` to the list setting `name`, unless it is there."""
        if value not in self.get_values(scope).get(name, ()):
            self._edit_table(scope, lambda table: _get_array(table, name).append(value))

    def remove_entries(self, scope: str | None, name: str, is_match: Callable[[Any], bool]) -> None:
        """Remove each entry of the list setting `name` whose validated value `is_match`."""
        entries = self.get_values(scope).get(name, ())
        indexes = [index for index, entry in enumerate(entries) if is_match(entry)]

        def remove_indexes(table: MutableMapping[str, Any]) -> None:
            array = _get_array(table, name)
            for index in reversed(indexes):
                del array[index]

        if indexes:
            self._edit_table(scope, remove_indexes)

    def save(self) -> None:
        """Write the edits, or leave the file as it was."""
        if not self.is_modified:
            return
        if self._read_text() != self._original_text:
            raise SetupError(f"Another program has just changed {self.path}. Try again.")
        try:
            overwrite_file(self.path, self._text.encode())
        except (OSError, UnicodeError) as error:
            raise SetupError(
                f"Cannot write {self.path}: {error}. With --once, a change is not saved."
            ) from None

    def _read_text(self) -> str:
        return settings.read_file_text(self.path, is_required=self._is_required)

    def _parse(self) -> None:
        document = settings.parse_document(self.path, self._text)
        self._values: dict[str | None, dict[str, Any]] = {
            None: settings.convert_table(
                self.path, "worker", document.get("worker", {}), _WORKER_SETTINGS
            )
        }
        for workspace_id, table in document.get("workspace", {}).items():
            self._values[workspace_id] = settings.convert_table(
                self.path, f"workspace.{workspace_id}", table, _TABLE_SETTINGS
            )

    def _edit_table(
        self, scope: str | None, edit: Callable[[MutableMapping[str, Any]], None]
    ) -> None:
        try:
            document = tomlkit.parse(self._text)
            if scope is None:
                edit(document.setdefault("worker", tomlkit.table()))
            else:
                tables = document.setdefault("workspace", tomlkit.table(is_super_table=True))
                edit(tables.setdefault(scope, tomlkit.table()))
        except ValueError as error:
            raise SetupError(f"Cannot edit {self.path}: {error}") from None
        self._text = tomlkit.dumps(document)
        self._parse()


def _get_array(table: MutableMapping[str, Any], name: str) -> list[Any]:
    """Return the array of the setting `name`, after converting a single value to one."""
    key = name.replace("_", "-")
    if not isinstance(table.get(key), list):
        table[key] = [table[key]] if key in table else []
    array: list[Any] = table[key]
    return array
