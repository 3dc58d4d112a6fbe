"""The JSON Schema of a job, derived from the tables of steps and options.

Requests are checked against the very schema that is published.
"""

import functools
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from haloband.planner.errors import RefusedError
from haloband.planner.options import Options
from haloband.planner.steps import STEPS
from haloband.workers.formats.table import SUFFIXES

Schema = dict[str, Any]

SERVER_OPTIONS = ("cluster", "scratch")
"""Only the operator says where work runs and spills."""
NOT_FINITE = {"type": "string", "enum": ["NaN", "nan", "Infinity", "inf", "-Infinity", "-inf"]}
REFERENCE = "A file id, a path under the data root, or a URL under an allowed prefix."
EXAMPLES = {
    "upload": {
        "summary": "Edges of an uploaded image",
        "value": {
            "source": "file-5d41402abc4b2a76b9719d911017c592",
            "steps": [{"op": "gaussian", "sigma": 2}, {"op": "sobel"}],
        },
    },
    "paths": {
        "summary": "From the data root to the data root",
        "value": {
            "source": "scenes/dem.tif",
            "steps": ["box:size=[19,4],mode=nearest"],
            "target": "smooth/dem.tif",
            "format": "cog",
            "options": {"dtype": "same", "overwrite": True},
        },
    },
}


class _Inputs(GenerateJsonSchema):
    """Describes what validators take, where pydantic would describe what they give."""

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        strict = super().function_before_schema(schema)
        if strict.get("type") != "array":
            return strict
        # One value stands for a list of them, as in `sigma: 2`.
        item = strict.get("items") or strict["prefixItems"][0]
        return strict if item.get("type") == "array" else {"anyOf": [item, strict]}

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        number = super().float_schema(schema)
        return {"anyOf": [number, NOT_FINITE]} if schema.get("allow_inf_nan", True) else number

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _schema(model: type[BaseModel]) -> Schema:
    return model.model_json_schema(schema_generator=_Inputs)


@functools.cache
def step_schemas() -> dict[str, Schema]:
    """By op. An argument that may name a file is marked `x-file`."""
    schemas = {op: _schema(step) for op, step in STEPS.items()}
    for op, schema in schemas.items():
        schema["required"] = ["op", *(name for name in schema.get("required", ()) if name != "op")]
        for name in STEPS[op].file_arguments:
            schema["properties"][name] |= {"x-file": True}
    return schemas


@functools.cache
def options_schema() -> Schema:
    schema = _schema(Options)
    for name in SERVER_OPTIONS:
        del schema["properties"][name]
    for option in schema["properties"].values():
        if "anyOf" in option:
            option["anyOf"].append({"type": "string", "description": "As on the command line."})
    return schema


def _job_schema(step: Schema, options: Schema) -> Schema:
    optional = {"type": ["string", "null"], "minLength": 1}
    return {
        "type": "object",
        "required": ["source", "steps"],
        "additionalProperties": False,
        "properties": {
            "source": {"type": "string", "minLength": 1, "description": REFERENCE},
            "steps": {"type": "array", "items": step},
            "target": optional | {"description": "A path or URL; else the result is stored."},
            "format": optional | {"description": "Of the result, such as tiff, cog, zarr or png."},
            "suffix": {
                "enum": [*SUFFIXES, None],
                "description": "A stored result is written as a target with this ending would be.",
            },
            "options": {"anyOf": [options, {"type": "null"}]},
        },
    }


def components() -> dict[str, Schema]:
    """The OpenAPI schemas that describe a job."""

    def link(name: str) -> Schema:
        return {"$ref": f"#/components/schemas/{name}"}

    steps = {f"{op}Step": schema for op, schema in step_schemas().items()}
    text = {"type": "string", "description": "As on the command line: `gaussian:sigma=2`."}
    return steps | {
        "Step": {"anyOf": [*map(link, steps), text]},
        "Options": options_schema(),
        "JobRequest": _job_schema(link("Step"), link("Options")),
    }


@functools.cache
def _validator(subject: str) -> Draft202012Validator:
    if subject == "job":
        return Draft202012Validator(_job_schema({"type": ["object", "string"]}, {"type": "object"}))
    return Draft202012Validator(
        options_schema() if subject == "options" else step_schemas()[subject]
    )


def conform(subject: str, value: Any) -> None:
    """Refuses a value that the schema of `subject` does not allow: `job`, `options` or an op."""
    if error := best_match(_validator(subject).iter_errors(value)):
        where = "".join(f"{part}: " for part in list(error.absolute_path)[:1])
        cause = error.message if len(error.message) < 200 else f"...{error.message[-200:]}"
        raise RefusedError(f"{subject}: {where}{cause}")
