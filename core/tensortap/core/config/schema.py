"""The config's JSON Schema. `python -m tensortap.core.config.schema` prints docs/config.schema.json."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tensortap.core.config.parameters import COLLECTION, HOOK, SCHEDULE, TEXT, Parameter
from tensortap.core.modes import ModeKeys

_COLLECTIONS = {"$ref": "#/properties/CollectionConfigurations"}


def json_schema() -> dict[str, Any]:
    collection = {
        "type": "object",
        "additionalProperties": False,
        "required": ["CollectionName"],
        "properties": {"CollectionName": TEXT.schema, "CollectionParameters": _parameters(COLLECTION)},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "tensortap debug config",
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "$schema": {"type": "string"},
            "S3Path": {"description": "From early SageMaker configs. It is ignored."},
            "LocalPath": {
                "description": "The trial's folder or, with S3OutputPath, the spool.",
                **_nullable(TEXT.schema),
            },
            "S3OutputPath": {
                "description": "The trial's place on S3.",
                "type": ["string", "null"],
                "pattern": "^s3://",
            },
            "HookParameters": _parameters(HOOK),
            "CollectionConfigurations": {"type": ["array", "null"], "items": collection},
            "Rules": {
                "description": "What a supervisor evaluates while the job runs.",
                "type": ["array", "null"],
                "items": {"anyOf": [TEXT.schema, _rule()]},
            },
            "MetricDefinitions": {
                "description": "Regular expressions whose first group is a metric in what the script prints.",
                "type": ["array", "null"],
                "items": {
                    "type": "object",
                    "required": ["Name", "Regex"],
                    "properties": {"Name": {"type": "string"}, "Regex": {"type": "string"}},
                },
            },
            "RuleCollections": {
                "description": "What the rules need. A supervisor fills this in.",
                **_COLLECTIONS,
            },
        },
        "$defs": {
            key: {"description": parameter.meaning, **_nullable(parameter.type.schema)}
            for key, parameter in {**HOOK, **COLLECTION}.items()
            if "." not in key
        },
    }


def _rule() -> dict[str, Any]:
    url = {"type": "string", "pattern": "^https?://"}
    webhook = {"type": "object", "additionalProperties": False, "required": ["webhook"], "properties": {"webhook": url}}
    return {
        "type": "object",
        "additionalProperties": False,
        "anyOf": [
            {"required": ["RuleConfigurationName"]},
            {"required": ["RuleParameters"], "properties": {"RuleParameters": {"required": ["rule_to_invoke"]}}},
        ],
        "properties": {
            "RuleConfigurationName": TEXT.schema,
            "RuleParameters": {"type": ["object", "null"]},
            "Source": {"description": "The Python file of a custom rule.", **_nullable(TEXT.schema)},
            "OtherTrials": {"type": ["array", "null"], "items": TEXT.schema},
            "CollectionsToSave": _COLLECTIONS,
            "Actions": {"type": ["array", "null"], "items": {"anyOf": [{"enum": ["report", "stop"]}, webhook]}},
        },
    }


def _nullable(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"anyOf": [*schema.get("anyOf", [schema]), {"type": "null"}]}


def _parameters(table: Mapping[str, Parameter]) -> dict[str, Any]:
    modes = "|".join(mode.name.lower() for mode in ModeKeys)
    return {
        "type": ["object", "null"],
        "additionalProperties": False,
        "properties": {key: {"$ref": f"#/$defs/{key}"} for key in table if "." not in key},
        "patternProperties": {rf"^({modes})\.{key}$": {"$ref": f"#/$defs/{key}"} for key in SCHEDULE},
    }


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
