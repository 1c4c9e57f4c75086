"""The base class of the results and documents that the SDK returns."""

from datetime import datetime
from typing import Any

from msgspec import Struct, structs


class Record(Struct):
    def to_dict(self) -> dict[str, Any]:
        """Return every field under its Python name, as values that `json.dumps` accepts."""
        fields: dict[str, Any] = convert_to_builtins(self)
        return fields


def convert_to_builtins(value: object) -> Any:
    match value:
        case Struct():
            return {name: convert_to_builtins(item) for name, item in structs.asdict(value).items()}
        case list() | tuple():
            return list(map(convert_to_builtins, value))
        case datetime():
            return value.isoformat()
    return value
