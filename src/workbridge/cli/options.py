"""Derives a command's flags from settings structs, and loads the settings."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource
from msgspec import Struct

from workbridge import settings
from workbridge.cli.variable_option import VariableOption
from workbridge.settings import Setting
from workbridge.state import SetupError, get_default_settings_file, get_librechat_settings_file

# sysexits.h: a configuration error, so a restart will not help.
EX_CONFIG = 78

log_level_option = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    default="info",
    cls=VariableOption,
    envvar="WORKBRIDGE_LOG_LEVEL",
    help="What to log on stderr  [default: info; env: WORKBRIDGE_LOG_LEVEL]",
)


def _build_option[C: Callable[..., Any]](setting: Setting, default: object) -> Callable[[C], C]:
    notes = [f"default: {default}"] if default else []
    notes += ["repeatable"] if setting.is_repeatable else []
    notes += [f"env: {setting.env[0]}"] if setting.env else []
    help_text = setting.description + (f"  [{'; '.join(notes)}]" if notes else "")
    if setting.value_type is bool:
        flag = f"--{setting.key}/--no-{setting.key}" if default else f"--{setting.key}"
        return click.option(flag, setting.name, is_flag=True, help=help_text)
    choices = (
        "|".join(get_args(setting.value_type))
        if get_origin(setting.value_type) is Literal
        else None
    )
    metavar = setting.metavar or choices or ("N" if setting.value_type is int else "TEXT")
    return click.option(
        f"--{setting.key}",
        setting.name,
        multiple=setting.is_repeatable,
        metavar=metavar,
        help=help_text,
    )


def settings_options[C: Callable[..., Any]](
    *settings_types: type[Struct], **defaults: object
) -> Callable[[C], C]:
    """Add `--config` and a flag for each setting. The command receives them as `**flags`."""

    def decorate(command: C) -> C:
        settings_by_name = {
            name: setting
            for settings_type in settings_types
            for name, setting in settings.list_settings(settings_type).items()
        }
        for setting in reversed(settings_by_name.values()):
            if not setting.secret:
                command = _build_option(setting, defaults.get(setting.name, setting.default))(
                    command
                )
        return click.option(
            "--config",
            type=click.Path(path_type=Path),
            cls=VariableOption,
            envvar="WORKBRIDGE_CONFIG",
            metavar="FILE",
            help="The settings file  [default: ~/.config/workbridge/settings.toml; "
            "env: WORKBRIDGE_CONFIG]",
        )(command)

    return decorate


class SettingsSources:
    """The flags and files that settings come from. Construct it inside the click command."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        get_source = click.get_current_context().get_parameter_source
        self.config: Path | None = flags["config"]
        self.settings_path = self.config.absolute() if self.config else get_default_settings_file()
        self.flags = {
            name: value
            for name, value in flags.items()
            if get_source(name) is ParameterSource.COMMANDLINE
        }

    def prepare_secret_files(self) -> list[Path]:
        """Return the paths to hide from agents, who could widen their sandbox by editing them.

        They include the default file even with `--config`, because the next start may read it.
        A sandbox can hide only a path that exists, so this creates the default file's directory.
        """
        default_file = get_default_settings_file()
        directory = default_file.parent.resolve()
        with suppress(OSError):  # Then no command can create it either.
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if default_file.is_symlink() and not default_file.exists():
                default_file.resolve().touch(0o600)
        files = {default_file.resolve(), self.settings_path.resolve()}
        return [directory, *sorted(file for file in files if directory not in file.parents)]

    def load[S: Struct](
        self, section: Literal["gateway", "worker"], settings_type: type[S], **defaults: object
    ) -> S:
        """Build `settings_type` from the flags, the variables and the files as they are now."""
        files = [self.settings_path]
        if section == "gateway":
            files.insert(0, get_librechat_settings_file())
        for file in files:
            is_required = self.config is not None and file is self.settings_path
            defaults |= settings.read_section(file, section, settings_type, is_required=is_required)
        return settings.load_settings(settings_type, defaults, self.flags)


@contextmanager
def report_setup_errors() -> Iterator[None]:
    """Report a `SetupError` as a command-line error with exit status `EX_CONFIG`."""
    try:
        yield
    except SetupError as error:
        exception = click.ClickException(str(error))
        exception.exit_code = EX_CONFIG  # type: ignore[misc]
        raise exception from None
