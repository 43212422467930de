"""Checks logged calls against Google's discovery documents, and prints the methods that they used.

Usage: discovery.py CALLS.json
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from googleapiclient import discovery_cache

Json = dict[str, Any]
TYPES = {"string": str, "integer": int, "number": (int, float), "boolean": bool, "object": dict, "array": list}


def methods(resource: Json) -> Iterator[Json]:
    yield from resource.get("methods", {}).values()
    for child in resource.get("resources", {}).values():
        yield from methods(child)


def routes(document: Json) -> Iterator[tuple[re.Pattern[str], Json, Json]]:
    for method in methods(document):
        paths = ["/" + document["servicePath"] + method.get("flatPath", method["path"])]
        if "mediaUpload" in method:
            paths.append(method["mediaUpload"]["protocols"]["simple"]["path"])
        for path in paths:
            yield re.compile(method["httpMethod"] + " " + re.sub(r"\{[^}]+\}", "[^/]+", path)), method, document


def resolve(document: Json, schema: Json) -> Json:
    resolved: Json = document["schemas"][schema["$ref"]] if "$ref" in schema else schema
    return resolved


def check_value(document: Json, schema: Json, value: Any, where: str) -> None:
    schema = resolve(document, schema)
    assert isinstance(value, TYPES[schema["type"]]), f"{where} is no {schema['type']}"  # type: ignore[arg-type]
    assert "enum" not in schema or value in schema["enum"], f"{where} cannot be {value}"
    if isinstance(value, list):
        for item in value:
            check_value(document, schema["items"], item, where + "[]")
    if isinstance(value, dict):
        for name, item in value.items():
            field = schema.get("properties", {}).get(name, schema.get("additionalProperties"))
            assert field, f"{where} has no field {name}"
            check_value(document, field, item, f"{where}.{name}")


def check_selection(document: Json, schema: Json, selection: str) -> None:
    """Checks a `fields` parameter such as `items(name,properties/metadata),nextPageToken`."""
    for path, inner in re.findall(r"([\w/]+)(?:\(([^)]*)\))?", selection):
        field = schema
        for name in path.split("/"):
            field = resolve(document, field)["properties"][name]
            field = field.get("items", field)
        check_selection(document, field, inner)


def check_call(call: Json, method: Json, document: Json) -> None:
    query = dict(parse_qsl(urlsplit(call["path"]).query))
    known = {**document["parameters"], **method.get("parameters", {})}
    for name, value in query.items():
        assert name in known, f"{method['id']} has no parameter {name}"
        # The document lists only `json` for `alt`, and says with a flag that a method can give its media.
        is_download = (name, value) == ("alt", "media") and method.get("supportsMediaDownload")
        assert is_download or value in known[name].get("enum", [value]), f"{name} cannot be {value}"
    if "fields" in query:
        check_selection(document, method["response"], query["fields"])
    if call["request"] is not None:
        check_value(document, method["request"], call["request"], method["id"] + " request")
    if call["status"] == 200 and query.get("alt") != "media":
        check_value(document, method["response"], call["reply"], method["id"] + " reply")


def main() -> None:
    documents = [json.loads(discovery_cache.get_static_doc(name, "v1")) for name in ("compute", "storage")]
    table = [route for document in documents for route in routes(document)]
    used = set()
    for call in json.loads(Path(sys.argv[1]).read_text()):
        line = call["method"] + " " + urlsplit(call["path"]).path
        found = [(method, document) for pattern, method, document in table if pattern.fullmatch(line)]
        assert found, f"no method is {line}"
        check_call(call, *found[0])
        used.add(found[0][0]["id"])
    print("\n".join(sorted(used)))


if __name__ == "__main__":
    main()
