"""The fields that bind an answer to a schema, a pattern, a list or a grammar."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import Field

from app.protocols.common.wire import ANY_OBJECT, Body, GuideSchema, Items, JsonObject, first, only_guide, required
from engine import Guide


class NamedSchema(Body):
    name: str | None = None
    description: str = ""
    schema_: JsonObject | None = Field(None, alias="schema")
    strict: bool = Field(False, description="Refuse what no grammar can enforce, where the default gives a notice.")


class ResponseFormat(NamedSchema):
    """Chat nests the schema under `json_schema`; the Responses API and llama-server do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def guides(self, where: str) -> Iterator[Guide]:
        named = self.json_schema or self
        schema = named.schema_
        if schema is not None and named.description and named.description != schema.get("description"):
            schema = {**schema, "description": f"{named.description}\n{schema.get('description', '')}".strip()}
        place = f"{where}.schema" if self.schema_ is not None else f"{where}.json_schema.schema"
        if self.type == "json_schema":
            yield Guide("json", required(schema, place), place, self.strict or named.strict)
        elif self.type == "json_object":
            yield Guide("json", schema or ANY_OBJECT, where)


class StructuredOutputs(Body):
    refused = {
        "structural_tag": "use tools with strict, or a grammar",
        "whitespace_pattern": "whitespace in JSON is always limited",
    }

    json_: GuideSchema = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = Field(None, description="GBNF or Lark.")


class GuideOptions(Body):
    """At most one of these may be set."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: GuideSchema = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    json_schema: GuideSchema = Field(None, description="The same as guided_json.")
    regex: str | None = Field(None, description="The same as guided_regex.")
    ebnf: str | None = Field(None, description="The same as guided_grammar.")
    grammar: str | None = Field(None, description="The same as guided_grammar.")

    def guide(self) -> Guide | None:
        return only_guide(list(self.guides()))

    def guides(self) -> Iterator[Guide]:
        if self.response_format:
            yield from self.response_format.guides("response_format")
        outputs = self.structured_outputs or StructuredOutputs.model_validate({})
        spellings: dict[
            Literal["json", "regex", "choice", "grammar"], dict[str, Mapping[str, Any] | str | list[str] | None]
        ]
        spellings = {
            "json": {
                "structured_outputs.json": first(outputs.json_, ANY_OBJECT if outputs.json_object else None),
                "guided_json": self.guided_json,
                "json_schema": self.json_schema,
            },
            "regex": {
                "structured_outputs.regex": outputs.regex,
                "guided_regex": self.guided_regex,
                "regex": self.regex,
            },
            "choice": {"structured_outputs.choice": outputs.choice, "guided_choice": self.guided_choice},
            "grammar": {
                "structured_outputs.grammar": outputs.grammar,
                "guided_grammar": self.guided_grammar,
                "ebnf": self.ebnf,
                "grammar": self.grammar,
            },
        }
        for kind, fields in spellings.items():
            for where, value in fields.items():
                if value is not None and value != "":
                    yield Guide(kind, tuple(value) if isinstance(value, list) else value, where)
