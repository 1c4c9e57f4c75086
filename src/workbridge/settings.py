"""Settings are defined once, as the fields of a struct; flags, variables and TOML derive from them.

A field that is itself a struct only groups its fields: they share their parent's namespace.
"""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin
lazy from difflib import get_close_matches

import msgspec
from msgspec import Meta, Struct

from workbridge.state import SetupError
from workbridge.text_input import read_text_file, read_variable

PositiveInt = Annotated[int, Meta(ge=1)]

SECTIONS = ("gateway", "worker", "workspace")
_PATH_METAVARS = ("PATH", "DIR", "FILE", "ID=DIR")


def define_setting(
    description: str, *env: str, metavar: str | None = None, secret: bool = False
) -> Meta:
    """Return the annotation of a settings field, with the variables in `env` that can set it.

    A `secret` gets no flag, because other users can read a process's command line.
    """
    return Meta(description=description, extra={"env": env, "metavar": metavar, "secret": secret})


@dataclass(frozen=True)
class Setting:
    """One field of a settings struct."""

    name: str
    annotation: Any
    default: Any
    description: str
    env: tuple[str, ...]
    metavar: str | None
    secret: bool

    @property
    def key(self) -> str:
        """The TOML key, which is also the flag without its leading dashes."""
        return self.name.replace("_", "-")

    @property
    def value_type(self) -> Any:
        return get_args(self.annotation)[0]

    @property
    def is_repeatable(self) -> bool:
        return get_origin(self.value_type) is tuple

    def convert(self, value: object, source: str, strict: bool) -> Any:
        """Validate `value`, or raise a `SetupError` that names its `source`."""
        try:
            return msgspec.convert(value, self.annotation, strict=strict)
        except msgspec.ValidationError as error:
            raise SetupError(f"{source}: {error}") from None


def _is_group(field: msgspec.structs.FieldInfo) -> bool:
    return isinstance(field.type, type) and issubclass(field.type, Struct)


@cache
def list_settings(settings_type: type[Struct]) -> dict[str, Setting]:
    """Return every setting of `settings_type` and of its groups, by field name."""
    settings_by_name: dict[str, Setting] = {}
    for field in msgspec.structs.fields(settings_type):
        if _is_group(field):
            settings_by_name |= list_settings(field.type)
            continue
        if get_origin(field.type) is not Annotated:  # It is derived from other settings.
            continue
        meta = next(meta for meta in get_args(field.type)[1:] if meta.description)
        extra = meta.extra or {}
        settings_by_name[field.name] = Setting(
            field.name,
            field.type,
            field.default,
            meta.description,
            extra["env"],
            extra["metavar"],
            extra["secret"],
        )
    return settings_by_name


def read_file_text(path: Path, *, is_required: bool) -> str:
    """Return the text of a settings file. One that is missing and not required is empty."""
    try:
        return read_text_file(path) if is_required or os.path.exists(path) else ""
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {path}: {error}") from None


def parse_document(path: Path, text: str) -> dict[str, Any]:
    """Return the tables in `text`, the content of the TOML file `path`."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"Cannot read {path}: {error}") from None
    for name, table in document.items():
        if name not in SECTIONS or not isinstance(table, dict):
            raise SetupError(f"{path}: unknown key `{name}`; keys go under [gateway] or [worker]")
    for name, table in document.get("workspace", {}).items():
        if not isinstance(table, dict):
            raise SetupError(f"{path}: `{name}` must be in a table named [workspace.ID]")
    return document


def read_section(
    path: Path, section: str, settings_type: type[Struct], *, is_required: bool = True
) -> dict[str, Any]:
    """Return the values in one `section` of a TOML file, with paths resolved against the file."""
    document = parse_document(path, read_file_text(path, is_required=is_required))
    return convert_table(path, section, document.get(section, {}), list_settings(settings_type))


def convert_table(
    path: Path, section: str, table: Mapping[str, Any], settings_by_name: Mapping[str, Setting]
) -> dict[str, Any]:
    """Validate `table`, the `section` of the file `path`, and return its values by field name."""
    settings_by_key = {setting.key: setting for setting in settings_by_name.values()}
    values = {}
    for key, value in table.items():
        if key not in settings_by_key:
            suggestion = _format_suggestion(key, settings_by_key)
            raise SetupError(f"{path}: unknown key `{key}` in [{section}]{suggestion}")
        setting = settings_by_key[key]
        normalized = [value] if setting.is_repeatable and not isinstance(value, list) else value
        converted = setting.convert(normalized, f"{path}: `{key}`", strict=True)
        values[setting.name] = _resolve_paths(setting, converted, path)
    return values


def _format_suggestion(key: str, settings_by_key: Mapping[str, Setting]) -> str:
    return "".join(
        f"; did you mean `{candidate}`?"
        for candidate in get_close_matches(key, settings_by_key, n=1)
    )


def _resolve_paths(setting: Setting, value: Any, file: Path) -> Any:
    if setting.metavar not in _PATH_METAVARS:
        return value
    if setting.is_repeatable and isinstance(value, tuple):
        return tuple(_resolve_paths(setting, entry, file) for entry in value)
    name, path = split_named_path(value) if setting.metavar == "ID=DIR" else (None, value)
    resolved_path = file.absolute().parent / os.path.expanduser(path)
    return f"{name}={resolved_path}" if name else str(resolved_path)


def split_named_path(text: str) -> tuple[str | None, str]:
    """Split `ID=DIR` into both parts. A bare `DIR`, which may have `=` after a `/`, has no id."""
    name, equals, path = text.partition("=")
    return (name, path) if equals and "/" not in name else (None, text)


def load_settings[S: Struct](
    settings_type: type[S], file_values: Mapping[str, Any], flags: Mapping[str, Any]
) -> S:
    """Build the settings. Precedence: `flags`, environment variables, `file_values`, defaults.

    A list in `file_values` is extended, not replaced.
    """
    values = {}
    for name, setting in list_settings(settings_type).items():
        if name in flags:
            values[name] = setting.convert(flags[name], f"--{setting.key}", strict=False)
        elif variable := next((env for env in setting.env if read_variable(env)), None):
            is_shell_text = (setting.metavar or "").endswith("COMMAND")  # its quotes are syntax
            text = os.environ[variable].strip() if is_shell_text else read_variable(variable)
            values[name] = setting.convert(
                text.split(",") if setting.is_repeatable else text, variable, False
            )
    return build_struct(settings_type, merge_values(file_values, values))


def merge_values(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with each list extended, and each other value replaced, by `overrides`."""
    merged = dict(base)
    for name, value in overrides.items():
        if isinstance(value, tuple):
            merged[name] = (*(entry for entry in base.get(name, ()) if entry not in value), *value)
        else:
            merged[name] = value
    return merged


def flatten_settings(group: Struct) -> dict[str, Any]:
    """Return the value of every setting of `group` and of its groups, by field name."""
    values: dict[str, Any] = {}
    for name in group.__struct_fields__:
        if isinstance(value := getattr(group, name), Struct):
            values |= flatten_settings(value)
        elif name in list_settings(type(group)):
            values[name] = value
    return values


def build_struct[S: Struct](settings_type: type[S], values: Mapping[str, Any]) -> S:
    """The inverse of `flatten_settings`. Raises `SetupError` if a value is invalid."""
    arguments = {
        field.name: build_struct(field.type, values) if _is_group(field) else values[field.name]
        for field in msgspec.structs.fields(settings_type)
        if _is_group(field) or field.name in values
    }
    try:
        return settings_type(**arguments)
    except ValueError as error:
        raise SetupError(str(error)) from None
