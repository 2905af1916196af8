"""The tools that a request offers, whichever API it came through."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dflash_trt.text.chat.schemas import pointed_to

Json = dict[str, Any]

MOST_FORMS = 64
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)  # a JSON schema
    strict: bool = False
    is_custom: bool = False  # its client takes a text in place of arguments

    @property
    def schema(self) -> Json:
        return {"type": "object", "properties": {}} | self.parameters

    def for_template(self) -> Json:
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": self.schema},
        }

    @cached_property
    def properties(self) -> dict[str, Json]:
        """Each parameter's schema, whether it is at the root or behind references and alternatives."""
        found: dict[str, list[Json]] = {}
        for part in self._parts_of_the_root():
            given = part.get("properties")
            for name, schema in given.items() if isinstance(given, dict) else ():
                found.setdefault(name, []).append(schema if isinstance(schema, dict) else {})
        return {name: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for name, schemas in found.items()}

    def required(self) -> set[str]:
        """Give the parameters that every call needs."""
        lists = (part.get("required") for part in self._parts_of_the_root(choices=False))
        return {name for names in lists if isinstance(names, list) for name in names if isinstance(name, str)}

    def _parts_of_the_root(self, choices: bool = True) -> list[Json]:
        parts = [self.schema]
        for part in parts:  # which grows meanwhile
            parts += self._inside(part, ("allOf", "anyOf", "oneOf") if choices else ("allOf",))
            del parts[MOST_FORMS:]
        return parts

    def forms_of(self, parameter: str) -> list[Json]:
        schema = self.properties.get(parameter, self.schema.get("additionalProperties"))
        return self.forms(schema) if isinstance(schema, dict) else []

    def forms(self, schema: Json) -> list[Json]:
        """List the alternatives that a parameter's schema allows, with references followed and enums typed."""
        forms, found = [], [schema]
        for form in found:  # which grows meanwhile
            found += (alternatives := self._alternatives(form))
            forms += [] if alternatives else [_with_type(form)]
            if len(found) > MOST_FORMS:  # references may go round in a circle
                return [schema]
        return forms

    def _alternatives(self, schema: Json) -> list[Json]:
        """List a schema's alternatives. Of parts that must all hold, those that say nothing of type are left out."""
        parts = self._inside(schema, ("allOf",))
        typed = [part for part in parts if part.keys() & {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}]
        return typed[:1] or self._inside(schema, ("anyOf", "oneOf"))

    def _inside(self, schema: Json, keywords: tuple[str, ...]) -> list[Json]:
        """List what a schema refers to, and what it lists under those keywords."""
        lists = (schema.get(keyword) for keyword in keywords)
        listed = [part for parts in lists if isinstance(parts, list) for part in parts[:MOST_FORMS]]
        return [part for part in (pointed_to(self.parameters, schema.get("$ref")), *listed) if isinstance(part, dict)]


def listed_values(form: Json) -> list[Any] | None:
    """List all the values that a form allows, if it has an `enum` or a `const`."""
    values = [form["const"]] if "const" in form else form.get("enum")
    return values if isinstance(values, list) and values else None


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def types_of(form: Json) -> set[str]:
    """Give the types that a form names, or that its keywords imply."""
    named = form.get("type", "object" if "properties" in form else "array" if "items" in form else None)
    names = {str(name).lower() for name in (named if isinstance(named, list) else [named] if named else [])}
    return names | {"null"} if form.get("nullable") is True else names


def _with_type(form: Json) -> Json:
    values = listed_values(form)
    return {"type": sorted(set(map(type_of, values)))} | form if values else form


@dataclass(frozen=True)
class ToolUse:
    tools: tuple[Tool, ...] = ()  # that the prompt describes
    callable: tuple[Tool, ...] = ()  # that this answer may call
    required: bool = False
    parallel: bool = True

    @cached_property
    def by_name(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.tools}

    @property
    def needs_grammar(self) -> bool:
        """Whether a grammar must enforce the calls. Otherwise they are only read, which costs the round nothing."""
        is_narrowed = len(self.callable) < len(self.tools)
        return bool(self.callable) and (self.required or is_narrowed or any(tool.strict for tool in self.callable))


NO_TOOLS = ToolUse()


@dataclass(frozen=True)
class ToolCall:
    """A call that the model has made."""

    id: str
    name: str
    arguments: Json

    @property
    def arguments_text(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)

    def for_template(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}
