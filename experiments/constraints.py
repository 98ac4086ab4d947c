"""`Json` on schemas in real use: how many are accepted, and how many texts finish and are valid."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
import referencing
import tyro
from common import RESULTS_DIRECTORY, cache_on_disk, get_model_key, log_row

import rage
from rage.evaluation.results import write_csv
from rage.evaluation.summary import Record
from rage.io.files import read_records

JSON_MAX_NEW_TOKENS, SCHEMA_CHUNK_SIZE = 512, 64


def is_valid_text(text: str, schema: dict[str, Any]) -> bool:
    """Whether `text` has no duplicate key and passes jsonschema with format checking."""
    objects: list[list[tuple[str, Any]]] = []
    json.loads(text, object_pairs_hook=objects.append)
    # Iglu's schemas are written in draft 4, and name no draft.
    draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft7Validator)
    validator = draft(
        schema, registry=referencing.Registry(), format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
    )
    return all(len(dict(pairs)) == len(pairs) for pairs in objects) and validator.is_valid(json.loads(text))


def generate_documents(lm: rage.LanguageModel, strategy: Any, records: Sequence[Record]) -> list[Record]:
    prompts = [f"Write an example of {record['name']} as JSON." for record in records]
    constraint = rage.Json([record["schema"] for record in records])
    completions = rage.complete(
        lm, prompts, strategy, chat=True, max_new_tokens=JSON_MAX_NEW_TOKENS, constraints=constraint
    )
    return [
        {"text": completion.text, "finish_reason": completion.finish_reason, "token_count": len(completion.tokens)}
        for completion in completions
    ]


def evaluate_schemas(data_directory: Path) -> Iterator[Record]:
    """Yield, for greedy and sampled decoding, how many schemas are accepted, and their texts finished and valid."""
    lm = rage.load("smollm2-instruct")
    accepted = []
    records = [
        record for path in sorted(data_directory.glob("schemas/*.jsonl")) for record in read_records(path, "name")
    ]
    for record in records:
        with contextlib.suppress(ValueError):
            rage.stream(lm, "", constraints=rage.Json(record["schema"]))
            accepted.append(record)
    for mode, strategy in {"greedy": rage.Greedy(), "sampled": rage.Sample()}.items():
        outputs = []
        for chunk in itertools.batched(accepted, SCHEMA_CHUNK_SIZE):
            generate = functools.partial(generate_documents, lm, strategy, chunk)
            outputs += cache_on_disk("constraints", [get_model_key(lm), mode, chunk], generate)
        finished = [pair for pair in zip(outputs, accepted, strict=True) if pair[0]["finish_reason"] == "eos"]
        yield {
            "mode": mode,
            "accepted": len(accepted),
            "refused": len(records) - len(accepted),
            "finished": len(finished),
            "valid": sum(is_valid_text(output["text"], record["schema"]) for output, record in finished),
            "finished_in_last_32_tokens": sum(
                output["token_count"] > JSON_MAX_NEW_TOKENS - 32 for output, _ in finished
            ),
            "median_tokens": np.median([output["token_count"] for output in outputs]),
        }


def main(data_directory: Path, /) -> None:
    """Write results/constraints_schemas.csv. `data_directory` holds schemas/*.jsonl."""
    write_csv(RESULTS_DIRECTORY / "constraints_schemas.csv", list(map(log_row, evaluate_schemas(data_directory))))


if __name__ == "__main__":
    tyro.cli(main)
