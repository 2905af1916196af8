"""The tools that a request offers, whichever API it came through."""

import json
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

MOST_FORMS = 64
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)  # a JSON schema
    strict: bool = False

    @property
    def schema(self) -> Json:
        return {"type": "object", "properties": {}} | self.parameters

    def for_template(self) -> Json:
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": self.schema},
        }

    def properties(self) -> dict[str, Json]:
        given = self.schema["properties"]
        return (
            {name: own if isinstance(own, dict) else {} for name, own in given.items()}
            if isinstance(given, dict)
            else {}
        )

    def forms(self, schema: Json) -> list[Json]:
        """The alternatives that a parameter's schema allows, with references followed and an enum's type spelt out."""
        forms, found = [], [schema]
        for form in found:  # which grows meanwhile
            found += (alternatives := self._alternatives(form))
            forms += [] if alternatives else [_with_type(form)]
            if len(found) > MOST_FORMS:  # references may go round in a circle
                return [schema]
        return forms

    def _alternatives(self, schema: Json) -> list[Json]:
        section, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
        named, wrapped = self.parameters.get(section), schema.get("allOf")
        if isinstance(named, dict) and name in named:
            found = [named[name]]
        elif isinstance(wrapped, list) and len(wrapped) == 1:
            found = wrapped
        else:
            found = schema.get("anyOf") or schema.get("oneOf") or []
        return [form for form in found[:MOST_FORMS] if isinstance(form, dict)] if isinstance(found, list) else []


def listed_values(form: Json) -> list[Any] | None:
    """All that it allows, if it has an `enum` or a `const`."""
    values = [form["const"]] if "const" in form else form.get("enum")
    return values if isinstance(values, list) and values else None


def _with_type(form: Json) -> Json:
    values = listed_values(form)
    return {"type": sorted({_TYPES.get(type(value), "null") for value in values})} | form if values else form


@dataclass(frozen=True)
class ToolUse:
    tools: tuple[Tool, ...] = ()  # that the prompt describes
    callable: tuple[Tool, ...] = ()  # that this answer may call
    required: bool = False
    parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        """Otherwise calls are only read, which costs the round nothing."""
        is_narrowed = len(self.callable) < len(self.tools)
        return bool(self.callable) and (self.required or is_narrowed or any(tool.strict for tool in self.callable))


NO_TOOLS = ToolUse()


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json

    @property
    def arguments_text(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)

    def for_template(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}
