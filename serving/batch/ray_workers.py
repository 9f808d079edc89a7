"""What runs on a Ray cluster: tasks that cut files into shards, and actors that score and write them.

A shard's name and rows depend on the input alone, and it is renamed into place when whole. So a task that Ray
runs again after a worker's death writes the same shard again, and the finished shards are the resume point.
"""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mpd.errors import MPDError
from mpd.serving.batch.request import Request, input_chunks, texts_and_errors
from mpd.serving.batch.slices import ChunkScorer
from mpd.serving.batch.workspace import move
from mpd.storage.loading import load_classifier
from mpd.tables.sources import Source
from mpd.tables.survey import Survey
from mpd.tables.writing import input_table, ipc_bytes

PROBE_ROWS = 512
PROBE_SECONDS = 2.0
HOSTED_SPEED = 10.0  # rows a second, which is assumed of a hosted model


@dataclass(frozen=True)
class Plan:
    """The job's settings, which are sent to every worker."""

    folder: Path
    threads: int
    gpus: float
    fingerprint: str
    pairs: bool
    request: Request
    sources: list[Source]
    surveyed: Survey
    scores: pa.Schema
    origin: pa.Schema  # the columns that say where a row came from
    shard_rows: int
    shards: Path


def measure_speed(plan: Plan) -> float:
    """Measure one worker's speed, in rows a second, on the first rows of the input."""
    scorer, options = ShardScorer(plan).scorer, plan.request.options
    if scorer.model.hosted:  # timing it would be paid for
        return HOSTED_SPEED
    chunks = input_chunks(plan.sources, options, plan.pairs, plan.scores, PROBE_ROWS)
    for chunk in filter(len, chunks):
        began = time.perf_counter()
        sorted_chunk = scorer.prepare(*texts_and_errors(chunk, options, plan.pairs))
        if not sorted_chunk.texts:
            continue
        for scores in scorer.run(sorted_chunk):
            if (seconds := time.perf_counter() - began) > PROBE_SECONDS or len(scores) == len(
                sorted_chunk.order
            ):
                return sorted_chunk.rows_done(len(scores)) / seconds
    return PROBE_ROWS  # no row can be scored, so any size will do


def read_shards(file: dict[str, Any], plan: Plan) -> Iterator[dict[str, Any]]:
    """Yield each unwritten shard as a single dataset row, so that Ray never splits or merges shards."""
    source, options = plan.sources[file["id"]], plan.request.options
    for number, chunk in enumerate(input_chunks([source], options, plan.pairs, plan.scores, plan.shard_rows)):
        if (plan.shards / (name := f"part-{file['id']:06d}-{number:06d}.parquet")).exists():
            continue
        table = input_table(chunk, plan.surveyed)
        for field, column in zip(plan.origin, ([source.name] * len(chunk), chunk.numbers), strict=True):
            table = table.append_column(field, pa.array(column, field.type))
        texts, errors = texts_and_errors(chunk, options, plan.pairs)
        texts = [None if error else text for text, error in zip(texts, errors, strict=True)]
        yield {"name": name, "table": ipc_bytes(table), "texts": json.dumps([texts, errors])}


class ShardScorer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @cached_property
    def scorer(self) -> ChunkScorer:
        """Loaded on first use, as Ray reports a task's error more plainly than a constructor's."""
        plan = self.plan
        model = load_classifier(plan.folder, device="cuda" if plan.gpus else "cpu", threads=plan.threads)
        if model.fingerprint != plan.fingerprint:
            raise MPDError(f"{plan.folder} is not the same classifier on every machine. Copy it again.")
        return ChunkScorer.of(model, plan.request)

    def __call__(self, shard: dict[str, Any]) -> dict[str, int]:
        texts, errors = json.loads(shard["texts"])
        sorted_chunk = self.scorer.prepare(
            [tuple(text) if isinstance(text, list) else text for text in texts], errors
        )
        *_, scores = self.scorer.run(sorted_chunk)
        table = pa.ipc.open_stream(shard["table"]).read_all()
        added = self.scorer.added(sorted_chunk, scores)
        for field, column in zip(added.schema, added.columns, strict=True):
            table = table.add_column(table.num_columns - len(self.plan.origin), field, column)
        unfinished = self.plan.shards.with_name(uuid.uuid4().hex)
        pq.write_table(table, unfinished)
        move(unfinished, self.plan.shards / shard["name"])
        return {"rows": len(table)}
