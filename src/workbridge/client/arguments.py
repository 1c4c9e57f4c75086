"""Validates and normalizes the arguments of the SDK's public methods, before any request is sent.

A parameter name means the same in every method, so one table maps each name to its converter.
`build_request` then applies the protocol's limits, which are therefore not repeated here. A wrong
type raises `TypeError`, and a wrong value raises `ArgumentError`; both name the parameter.
"""

import inspect
import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from pathlib import PurePath, PurePosixPath
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from workbridge.client.address import normalize_url, validate_header_value
from workbridge.client.errors import ArgumentError, NotStarted, NotStartedArgumentError
from workbridge.protocol import tools
from workbridge.protocol.api.documents import State
from workbridge.protocol.fields import OperationId, WorkspaceId, WorktreeName
from workbridge.protocol.link.ports import Port

type Converter = Callable[[Any], Any]

# In milliseconds, this is still an exact JSON number.
MAX_TIMEOUT_SECONDS = 9e12
# msgspec raises one exception class for wrong types and wrong values.
_TYPE_ERROR_PATTERN = re.compile(r", got `|missing required field|unknown field")

NonEmptyText = Annotated[str, Meta(min_length=1)]


class _EditFields(Struct, forbid_unknown_fields=True):
    """The fields of `Edit` under their Python names; `Edit` itself converts from camelCase."""

    old_text: NonEmptyText
    new_text: str
    replace_all: bool | UnsetType = UNSET


def _build_converter(annotation: Any) -> Converter:
    return partial(msgspec.convert, type=annotation)


def _convert_text(value: object, annotation: Any = str) -> str:
    # msgspec accepts a subclass of `str` but cannot encode one.
    text = str.__str__(msgspec.convert(value, annotation))
    if not text.isascii():
        text.encode()  # raises for a lone surrogate
    return text


def _convert_header(description: str, value: object) -> str:
    return validate_header_value(description, _convert_text(value).strip())


def _convert_path(value: Any) -> str:
    """Remove `./` and a trailing slash. The workspace root becomes `.`."""
    path = value.as_posix() if isinstance(value, PurePath) else os.fspath(value)  # for Windows
    return str(PurePosixPath(_convert_text(path)))


def _convert_sequence(value: object) -> list[Any]:
    """Accept any iterable but text, which yields characters, a mapping, and an unordered set."""
    is_ambiguous = isinstance(value, str | bytes | bytearray | Mapping | set | frozenset)
    if is_ambiguous or not isinstance(value, Iterable):
        raise TypeError(f"Expected a list, got `{type(value).__name__}`")
    return list(value)


def _convert_path_filter(value: object) -> list[str]:
    """An empty list or path would select everything, so that `undo` would revert too much."""
    paths = _convert_sequence(value)
    if not paths or "" in paths:
        raise ValueError("Expected at least one path, and no empty one")
    return list(map(_convert_path, paths))


def _convert_command(value: object) -> str:
    if not isinstance(value, str):
        value = shlex.join(map(os.fsdecode, _convert_sequence(value)))
    return _convert_text(value)


def _convert_edit(value: object) -> tools.Edit:
    if isinstance(value, tools.Edit):
        value = {name: v for name, v in msgspec.structs.asdict(value).items() if v is not UNSET}
    elif isinstance(value, tuple | list) and len(value) in (2, 3):
        value = dict(zip(_EditFields.__struct_fields__, value, strict=False))
    elif not isinstance(value, Mapping):
        raise TypeError("Expected a list of pairs (old_text, new_text), dictionaries or `Edit`s")
    edit = msgspec.convert(value, _EditFields)
    return tools.Edit(_convert_text(edit.old_text), _convert_text(edit.new_text), edit.replace_all)


def _convert_states(value: object) -> list[State]:
    return msgspec.convert([value] if isinstance(value, str) else value, list[State])


def _convert_bytes(value: Any) -> bytes:
    return value if isinstance(value, bytes) else memoryview(value).tobytes()


def _convert_input(value: object) -> bytes:
    return _convert_text(value).encode() if isinstance(value, str) else _convert_bytes(value)


def _convert_env(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise TypeError(f"Expected a mapping, got `{type(value).__name__}`")
    return {_convert_text(name): _convert_text(text) for name, text in value.items()}


def _convert_callback(value: object) -> object:
    if not callable(value) or inspect.iscoroutinefunction(value):
        raise TypeError("Expected a function that is not `async`")
    return value


def _convert_wait_seconds(value: object) -> float:
    """The time to wait for an operation may be infinite, or negative if it has already expired."""
    if math.isnan(seconds := msgspec.convert(value, float)):
        raise ValueError("Expected a number of seconds, not NaN")
    return seconds


_convert_bool = _build_converter(bool)
_convert_int = _build_converter(int)
_convert_timeout = _build_converter(Annotated[float, Meta(gt=0, le=MAX_TIMEOUT_SECONDS)])

_TerminalLength = Annotated[int, Meta(ge=1, le=10_000)]

_CONVERTERS: dict[str, Converter] = {
    "env": _convert_env,
    "stdin": _convert_input,
    "open_stdin": _convert_bool,
    "terminal": _build_converter(tuple[_TerminalLength, _TerminalLength]),
    "url": lambda value: normalize_url(_convert_text(value)),
    "token": partial(_convert_header, "The token"),
    "worker_id": partial(_convert_header, "The worker id"),
    "reconnect_timeout": _build_converter(Annotated[float, Meta(ge=0)]),
    "on_retry": _convert_callback,
    "workspace_id": partial(_convert_text, annotation=WorkspaceId),
    "worktree": partial(_convert_text, annotation=WorktreeName),
    "state": _convert_states,
    "unsuccessful": _convert_bool,
    "limit": _build_converter(Annotated[int, Meta(ge=0)]),
    "command": _convert_command,
    "cwd": _convert_path,
    "timeout": _convert_timeout,
    "queue_timeout": _convert_timeout,
    "detached": _convert_bool,
    "idempotency_key": partial(_convert_header, "The idempotency key"),
    "path": _convert_path,
    "after_path": lambda value: _convert_path(value) + "/" * os.fspath(value).endswith("/"),
    "conversation": partial(_convert_text, annotation=NonEmptyText),
    "regex": _convert_bool,
    "ignore_case": _convert_bool,
    "glob": _convert_text,
    "context_lines": _convert_int,
    "depth": _convert_int,
    "hidden": _convert_bool,
    "binary": _convert_bool,
    "start_line": _convert_int,
    "max_lines": _convert_int,
    "max_results": _convert_int,
    "query": _convert_text,
    "content": _convert_text,
    "data": _convert_bytes,
    "overwrite": _convert_bool,
    "max_bytes": _convert_int,
    "port": _build_converter(Port),
    "local_port": _build_converter(Annotated[int, Meta(ge=0, le=65535)]),
    "on_error": _convert_callback,
    "edits": lambda value: [_convert_edit(edit) for edit in _convert_sequence(value)],
    "tolerant": _convert_bool,
    "expected_base_sha256": _convert_text,
    "operation_id": partial(_convert_text, annotation=OperationId),
    "since": _convert_bool,
    "paths": _convert_path_filter,
    "stat": _convert_bool,
    "max_files": _build_converter(Annotated[int, Meta(ge=1)]),
    "dry_run": _convert_bool,
}
_OPERATION_CONVERTERS: dict[str, Converter] = {
    "operation_id": partial(_convert_text, annotation=NonEmptyText),
    "timeout": _convert_wait_seconds,
    "wait": _convert_wait_seconds,
    "cursor": partial(_convert_text, annotation=Annotated[str, Meta(pattern=r"^[0-9]{1,16}\Z")]),
    "encoding": _build_converter(Literal["utf8", "base64"]),
    "stream": _build_converter(Literal["stdout", "stderr"]),
    "follow": _convert_bool,
    "decode": _convert_bool,
    "data": _convert_input,
    "columns": _build_converter(_TerminalLength),
    "rows": _build_converter(_TerminalLength),
    "on_status": _convert_callback,
}


def validate_arguments[F: Callable[..., Any]](method: F) -> F:
    """Decorate a method of a client or a workspace. An invalid value raises a `NotStarted`."""
    return _wrap_method(method, _CONVERTERS, NotStartedArgumentError)


def validate_operation_arguments[F: Callable[..., Any]](method: F) -> F:
    """Decorate a method about an existing operation, for which `NotStarted` would be untrue."""
    return _wrap_method(method, _OPERATION_CONVERTERS, ArgumentError)


def _wrap_method[F: Callable[..., Any]](
    method: F, converters: Mapping[str, Converter], error_type: type[ArgumentError]
) -> F:
    _, *parameters = inspect.signature(method).parameters.values()
    # A parameter without a converter raises KeyError here, at import time.
    method_converters = {parameter.name: converters[parameter.name] for parameter in parameters}
    defaults = {parameter.name: parameter.default for parameter in parameters}
    positional_names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    def convert_argument(name: str, value: object) -> object:
        if name not in defaults or value is defaults[name]:
            return value  # for an unknown name, the call raises Python's own TypeError
        try:
            return method_converters[name](value)
        except UnicodeEncodeError:
            raise error_type(f"`{name}` must be UTF-8", "BAD_REQUEST") from None
        except (TypeError, ValueError, NotStarted) as error:
            message = f"Invalid `{name}`: {error}"
            if isinstance(error, TypeError) or _TYPE_ERROR_PATTERN.search(message):
                raise TypeError(message) from None
            raise error_type(message, "BAD_REQUEST") from None

    def call_method(self: object, /, *args: object, **kwargs: object) -> Any:
        return method(
            self,
            *map(convert_argument, positional_names, args, strict=False),
            *args[len(positional_names) :],
            **{name: convert_argument(name, value) for name, value in kwargs.items()},
        )

    async def await_method(self: object, /, *args: object, **kwargs: object) -> Any:
        return await call_method(self, *args, **kwargs)

    wrapper = await_method if inspect.iscoroutinefunction(method) else call_method
    return cast(F, wraps(method)(wrapper))


def build_request[R: tools.Request](request_type: type[R], fields: Mapping[str, object]) -> R:
    """Build a `request_type` from the `fields` that are not None, within the protocol's limits."""
    wire_names = dict(
        zip(request_type.__struct_fields__, request_type.__struct_encode_fields__, strict=True)
    )
    body = {wire_names[name]: value for name, value in fields.items() if value is not None}
    try:
        return msgspec.convert(body, request_type)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", "`")
        for name, wire_name in wire_names.items():
            message = message.replace(f"`{wire_name}`", f"`{name}`")
        raise NotStartedArgumentError(message, "BAD_REQUEST") from None
