import json

import pytest
from jsonschema import Draft202012Validator

from kernelproof.records.format_1 import upgraded
from kernelproof.records.schemas import MODELS, render
from support.archives import REPOSITORY


@pytest.mark.parametrize("name", MODELS)
def test_schemas_describe_the_current_models(name):
    committed = json.loads((REPOSITORY / "schemas" / name).read_text())
    Draft202012Validator.check_schema(committed)
    current = json.loads(render(MODELS[name]))
    assert committed == current, "run `make schemas`"


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("RESULT.schema.json", "boards/*/RESULT.json"),
        ("run.schema.json", "results/*/run.json"),
        ("run.schema.json", "results/*/reruns/*.json"),
        ("integration.schema.json", "results/*/integration/*.json"),
        ("serving.schema.json", "results/*/serving/*.json"),
    ],
)
def test_published_records_fit_their_schema_and_damaged_ones_do_not(name, pattern):
    validator = Draft202012Validator(json.loads((REPOSITORY / "schemas" / name).read_text()))
    records = [json.loads(path.read_text()) for path in REPOSITORY.glob(pattern)]
    records = [upgraded(own) | {"format_version": 2} if own["format_version"] == 1 else own for own in records]
    assert len(records) >= (4 if name.startswith(("RESULT", "run")) else 1)
    for record in records:
        validator.validate(record)
        assert not validator.is_valid(record | dict.fromkeys(("submission_sha256", "ast_digest"), "not a hash"))
