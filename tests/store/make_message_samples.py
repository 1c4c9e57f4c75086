"""Prints one JSON line for each message that release 08a0a34 can encode.

`make_release_samples` runs this file with that release's interpreter, so it uses that release's
module names and only the syntax of Python 3.11.
"""

import itertools
import json
import re
from functools import reduce
from operator import or_

import msgspec
from msgspec import inspect

from workbridge import link
from workbridge.protocol import frames, questions, work
from workbridge.worker import journal

CONSTRAINED_STRINGS = ("op_" + "0a" * 14 + "0", "0a" * 32)


def list_leaf_classes(base):
    subclasses = base.__subclasses__()
    return [leaf for child in subclasses for leaf in list_leaf_classes(child)] or [base]


def list_untagged_structs(module):
    return [
        value
        for value in vars(module).values()
        if isinstance(value, msgspec.StructMeta)
        and value.__module__ == module.__name__
        and value.__struct_config__.tag is None
        and not value.__subclasses__()
    ]


def list_message_types():
    """For each message category: its codec, and the types that a receiver decodes it as."""
    return {
        "to_worker": ("msgpack", [frames.ToWorker]),
        "to_gateway": ("msgpack", [frames.ToGateway]),
        # Includes the handshake and flow-control frames, which have no union.
        "frame": ("msgpack", [reduce(or_, list_leaf_classes(link.Frame))]),
        "rpc_request": ("msgpack", [questions.AnyQuestion]),
        "rpc_response": ("msgpack", list_untagged_structs(questions)),
        "work": ("json", [work.Work]),
        "enrolment": ("json", [frames.Enrolment]),
        "journal_header": ("json", list_untagged_structs(journal)),
        "journal_record": ("json", [journal._record.type]),
    }


def build_values(info, name):
    """Values of a type that together use each of its union members, enum members and literals."""
    match info:
        case inspect.Metadata():
            return build_values(info.type, name)
        case inspect.UnionType():
            return [value for member in info.types for value in build_values(member, name)]
        case inspect.NoneType():
            return []
        case inspect.BoolType():
            return [True, False]
        case inspect.IntType():
            return [7]
        case inspect.FloatType():
            return [1.5]
        case inspect.BytesType():
            return [b"\0\xff" * 16]
        case inspect.StrType():
            candidates = ("path/é" if name.endswith("path") else f"{name} é", name)
            pattern = re.compile(info.pattern or "")
            return [next(filter(pattern.search, candidates + CONSTRAINED_STRINGS))]
        case inspect.LiteralType():
            return list(info.values)
        case inspect.EnumType():
            return list(info.cls)
        case inspect.ListType() | inspect.VarTupleType():
            return [build_values(info.item_type, name)]
        case inspect.DictType():
            return [{"key": value} for value in build_values(info.value_type, name)]
        case inspect.StructType():
            return build_structs(info)
    raise TypeError(f"no sample value for field {name} of type {info}")


def build_structs(info):
    # A default value would be omitted from the encoding.
    columns = {
        field.name: [v for v in build_values(field.type, field.name) if v != field.default]
        for field in info.fields
    }
    rows = [
        {name: values[index % len(values)] for name, values in columns.items()}
        for index in range(max(map(len, columns.values()), default=1))
    ]
    # An edit request has either `edits` or a single replacement. The last sample has only the
    # required fields, which pins the defaults and whether they are omitted.
    optional = {field.name for field in info.fields if not field.required}
    if "edits" in columns:
        exclusions = [{"edits"}, {"old_text", "new_text"}, optional - {"edits"}]
    else:
        exclusions = [set(), optional]
    return [
        info.cls(**{name: value for name, value in row.items() if name not in excluded})
        for row, excluded in itertools.product(rows, exclusions)
    ]


def print_samples():
    printed = set()
    for category, (codec, types) in list_message_types().items():
        for info in inspect.multi_type_info(types):
            for value in build_values(info, category):
                data = getattr(msgspec, codec).encode(value)
                if (codec, data) not in printed:
                    printed.add((codec, data))
                    sample = {"category": category, "type": type(value).__name__, "hex": data.hex()}
                    print(json.dumps(sample))


if __name__ == "__main__":
    print_samples()
