"""JSON Schemas of the records, for readers in other languages. `make schemas` writes them to `schemas/`."""

import json
from pathlib import Path

from kernelproof.records.base import Record
from kernelproof.records.board import BoardRecord
from kernelproof.records.handback import Handback
from kernelproof.records.index import Index
from kernelproof.records.integration import Integration
from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.records.serving import Serving
from kernelproof.records.settings import Settings
from kernelproof.records.survey import Survey

MODELS: dict[str, type[Record]] = {
    "RESULT.schema.json": Result,
    "run.schema.json": Run,
    "board.schema.json": BoardRecord,
    "index.schema.json": Index,
    "integration.schema.json": Integration,
    "serving.schema.json": Serving,
    "survey.schema.json": Survey,
    "handback.schema.json": Handback,
    "kernelproof.schema.json": Settings,
}


def render(model: type[Record]) -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **model.model_json_schema()}
    return json.dumps(schema, indent=2) + "\n"


if __name__ == "__main__":
    for name, model in MODELS.items():
        Path("schemas", name).write_text(render(model), newline="\n")
