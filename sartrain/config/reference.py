"""The manual's tables of settings. `python -m sartrain.config.reference` prints them."""

from typing import Any

from sartrain.config.sections import SECTIONS

# The defaults of these depend on the training data or the device.
AUTOMATIC_SETTINGS = ("bands", "anchor_size", "image_size", "crop", "epochs", "micro_batches", "maritime", "pixel_size")
TYPE_NAMES = {"integer": "int", "number": "float", "boolean": "bool", "string": "str", "array": "list of str"}
BOUND_SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def _format_type(schema: dict[str, Any]) -> str:
    schema = schema.get("anyOf", [schema])[0]  # the other alternative is null
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    bounds = ", ".join(f"{sign} {schema[key]:g}" for key, sign in BOUND_SIGNS.items() if key in schema)
    return f"{TYPE_NAMES[schema['type']]} {bounds}".strip()


def _format_default(name: str, value: Any) -> str:
    if name in AUTOMATIC_SETTINGS:
        return "automatic"
    return "" if value in (None, []) else f"`{str(value).lower()}`"


def format_settings_tables() -> str:
    """Return a Markdown table for each section."""
    tables = []
    for section_name, section in SECTIONS.items():
        lines = [f"| {section_name} setting | type | default | description |", "| --- | --- | --- | --- |"]
        for name, schema in section.model_json_schema(mode="serialization")["properties"].items():
            if not name.endswith("_plugin"):
                default = _format_default(name, schema["default"])
                lines.append(f"| `{name}` | {_format_type(schema)} | {default} | {schema['description']} |")
        tables.append("\n".join(lines))
    return "\n\n".join(tables)


if __name__ == "__main__":
    print(format_settings_tables())
