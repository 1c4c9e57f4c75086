"""Rewrites a JSON Schema into the subset that every model provider accepts.

Gemini rejects `$ref`, `$defs`, `anyOf`, `oneOf`, `allOf`, `const`, exclusive bounds and a list of
types. The MCP library still validates arguments against the full definition.
"""

from typing import Any

type Schema = dict[str, Any]


def simplify_schema(root: Schema, *, allow_null: bool = False) -> Schema:
    """Inline the references in `root`, and reduce each union to its first member but null.

    With `allow_null`, as a result needs, a nullable union becomes a schema without a type.
    """

    def simplify_member(schema: Schema) -> Schema:
        schema = {key: value for key, value in schema.items() if key not in ("$defs", "title")}
        if schema.get("default", "") is None:
            del schema["default"]
        if reference := schema.pop("$ref", None):
            return simplify_member(root["$defs"][reference.rpartition("/")[2]] | schema)
        if members := schema.pop("anyOf", None):
            if allow_null:
                return schema
            return simplify_member(next(m for m in members if m.get("type") != "null") | schema)
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        if "exclusiveMinimum" in schema:
            schema["minimum"] = schema.pop("exclusiveMinimum")
        for keyword in ("items", "additionalProperties"):
            if isinstance(schema.get(keyword), dict):
                schema[keyword] = simplify_member(schema[keyword])
        if properties := schema.get("properties"):
            schema["properties"] = {name: simplify_member(properties[name]) for name in properties}
        return schema

    return simplify_member(root)
