"""Parses and checks a checkpoint's manifest.json. docs/saving.md describes its fields."""

from __future__ import annotations

import re
from typing import Any

from tf_fusedopt._saving import json_fields
from tf_fusedopt._saving.header import FORMAT_VERSION, FORMATS
from tf_fusedopt._saving.json_fields import dict_of, flag, list_of, or_none, text, whole

# Both texts are part of the file format. In the manifest's "description", `WEIGHTS` is a key, and
# `SHARD` takes the place of a sharded variable's shape.
WEIGHTS, SHARD = "the number of weights", "a piece"
_DTYPES = "bool|u?int(8|16|32|64)|b?float16|float(32|64)|complex(64|128)|float8_e4m3fn|float8_e5m2"
_VARIABLE = re.compile(rf"({_DTYPES}) ({SHARD}|\([\w, ]*\))")
_OPTIMIZER_FIELDS = {"trains": or_none(list_of(or_none(whole(0)))), "trains_all": flag}


def parse_manifest(data: bytes) -> dict[str, Any]:
    """Raises `RecordError` for a damaged manifest, and `ValueError` for a later format version."""
    manifest = json_fields.parse(data)
    json_fields.require(manifest, {"format_version": whole(1)})
    if (version := manifest["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {version}, and this release of tf_fusedopt reads "
            f"up to {FORMAT_VERSION}. Upgrade tf_fusedopt."
        )
    json_fields.require(
        manifest,
        needed={
            "sizes": lambda sizes: bool(sizes) and list_of(whole(1))(sizes),
            "description": dict_of(text),
            "extra": json_fields.anything,
        },
        optional={
            "apart": whole(0),
            "digests": lambda digests: (
                list_of(text)(digests) and len(digests) == len(manifest["sizes"])
            ),
            "optimizers": dict_of(dict_of(json_fields.anything)),
            "local": list_of(text),
            "build": lambda build: isinstance(build, dict | list),
            "formats": FORMATS,
        },
    )
    for record in manifest.get("optimizers", {}).values():
        json_fields.require(record, _OPTIMIZER_FIELDS, {"parts": list_of(list_of(whole(-1)))})
    description = manifest["description"]
    # Keys such as "the optimizer" describe the model. All others are names of variables.
    variables = [subject for subject in description if not subject.startswith("the ")]
    checks = dict.fromkeys(variables, lambda value: bool(_VARIABLE.fullmatch(value)))
    json_fields.require(
        description, {WEIGHTS: lambda count: bool(re.fullmatch("[0-9]{1,9}", count))}
    )
    json_fields.require(description, checks)
    return manifest
