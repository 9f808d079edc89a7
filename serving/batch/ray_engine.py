"""The driver for scoring on Ray Data, into a folder of Parquet shards."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mpd.errors import MPDError
from mpd.inference.scores import Limits, check_limits
from mpd.machine import allowed_cpus
from mpd.manifest import value_hash
from mpd.serving.batch.ray_cluster import ClusterOptions, ray_session
from mpd.serving.batch.ray_workers import Plan, ShardScorer, measure_speed, read_shards
from mpd.serving.batch.request import SILENT, Listener, Request, input_chunks
from mpd.serving.batch.results import STAGE, Summary, added_schema
from mpd.serving.batch.workspace import ResumePoint, check_unchanged, identify, stamp, workspace
from mpd.storage.folder import label_space, read_stages
from mpd.storage.hub import find_folder
from mpd.tables.sources import find_sources, format_of
from mpd.tables.survey import survey

SHARD = re.compile(r"part-\d{6,}-\d{6,}\.parquet")
SHARDS_PER_WORKER = 8  # at least, so that a small input is still shared out evenly
SHARD_SECONDS = 60  # of work in a shard, which is the most that a worker's crash loses
SHARD_ROWS = 32_768  # at most
WAIT_SECONDS = 60  # for the first worker, before the user is told


def score_on_ray(
    folder: str, request: Request, cluster: ClusterOptions, listener: Listener = SILENT
) -> Summary:
    _check_out(request)
    request = replace(request, fallback=False)  # a shard is final, so a hosted stage's failure stops the run
    sources = find_sources(request.source, request.options)
    if any(source.is_pipe for source in sources):
        raise MPDError(
            "Ray's workers can't read a pipe. Save the input as a file, or leave out --engine ray."
        )
    sources = [replace(source, path=Path(str(source.path)).resolve()) for source in sources]
    stamps = [stamp(source.path) for source in sources]
    cpus = cluster.workers * cluster.threads if cluster.workers and cluster.threads else allowed_cpus()
    path = find_folder(folder).resolve()
    stages = read_stages(path)  # the model is not loaded: there may be no GPU here
    first, fp16 = stages[0], any(stage["readers"][0]["precision"] == "fp16" for stage in stages)
    space, limits = label_space(first), Limits.of(first)
    check_limits(space, request.threshold, request.max_novelty)
    novelty = request.shows_novelty(first["max_novelty"])
    scores = added_schema(space, request.prefix, novelty, len(stages) > 1)
    with workspace(request, sources) as work, ray_session(cluster.address, cpus) as ray:
        workers, threads, gpus = cluster.sized(
            [node["Resources"] for node in ray.nodes() if node["Alive"]], fp16
        )
        origin = pa.schema(
            {f"{request.prefix}source_file": pa.string(), f"{request.prefix}source_row": pa.int64()}
        )

        identity = identify(request, sources, first["hash"], "ray")
        identity["names of the files"] = value_hash([source.name for source in sources])
        resume_point = work.resume(identity, request, listener)
        if resume_point and work.is_published(resume_point):
            return _summary(work.target, scores, origin, limits)
        work.check_target(request.overwrite)
        if resume_point:
            listener.note(f"Going on from the shards in {work.folder}.")
            surveyed = resume_point.surveyed
        else:
            added = pa.schema([*scores, *origin])
            surveyed = survey(input_chunks(sources, request.options, first["pairs"], added))
            surveyed = replace(
                surveyed, schema=surveyed.schema.remove_metadata()
            )  # it describes a whole file
        plan = Plan(
            folder=path,
            threads=threads,
            gpus=gpus,
            fingerprint=first["hash"],
            pairs=first["pairs"],
            request=request,
            sources=sources,
            surveyed=surveyed,
            scores=scores,
            origin=origin,
            shard_rows=0,
            shards=(shards := work.files / "shards"),
        )
        if not resume_point:
            size = shard_rows(surveyed.rows, workers, _speed(plan, listener))
            work.start()
            work.save(resume_point := ResumePoint(identity, surveyed, {"shard_rows": size}))
        plan = replace(plan, shard_rows=resume_point.state["shard_rows"])
        shards.mkdir(exist_ok=True)
        done = sum(pq.read_metadata(shard).num_rows for shard in shards.iterdir())
        for rows in _run(plan, workers):
            listener.progress(done := done + rows, plan.surveyed.rows)
        check_unchanged(work, sources, stamps)
        if (summary := _summary(shards, scores, origin, limits)).rows != plan.surveyed.rows:
            raise MPDError(
                f"The shards hold {summary.rows:,} rows, not {plan.surveyed.rows:,}. Every machine must see "
                f"the same input. Fix that, delete {work.folder} and run the command again."
            )
        work.require_scored_rows(summary)
        _check_out(request)
        work.publish(shards, resume_point, request.overwrite)
        return summary


def shard_rows(rows: int, workers: int, speed: float) -> int:
    """Choose the number of rows in a shard. `speed` is one worker's speed, in rows a second."""
    even_share = max(16, rows // (workers * SHARDS_PER_WORKER))
    return max(1, min(SHARD_ROWS, even_share, int(speed * SHARD_SECONDS)))


def _speed(plan: Plan, listener: Listener) -> float:
    import ray

    # With max_calls its process ends, and gives the model's memory back.
    task = ray.remote(num_cpus=plan.threads, num_gpus=plan.gpus, max_calls=1)(measure_speed).remote(plan)
    if not ray.wait([task], timeout=WAIT_SECONDS)[0]:
        listener.note(f"Waiting for a worker with {plan.threads} CPUs and {plan.gpus:g} GPUs to start.")
    return ray.get(task)


def _run(plan: Plan, workers: int) -> Iterator[int]:
    """Yield the number of rows in each shard as it is written."""
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    # Ray counts the files, not the shards that they are cut into.
    warnings.filterwarnings("ignore", "The minimum number of concurrent actors")
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # Ray gives up after 30 minutes with no finished shard, which later, longer texts may well take.
    context.execution_no_progress_timeout_s = -1
    context.raise_original_map_exception = True
    context.target_max_block_size = 1  # a block for each shard, or one actor would be handed a whole file
    files = ray.data.from_items([{"id": number} for number in range(len(plan.sources))])
    # The actors may hold every CPU, and reading takes next to none.
    shards = files.flat_map(
        read_shards, fn_args=[plan], num_cpus=0, compute=ray.data.TaskPoolStrategy(size=max(1, workers // 2))
    )
    written = shards.map(
        ShardScorer,
        fn_constructor_args=[plan],
        num_cpus=plan.threads,
        num_gpus=plan.gpus,
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=2),
    )
    yield 0
    yield from (row["rows"] for row in written.iter_rows())


def _summary(shards: Path, scores: pa.Schema, origin: pa.Schema, limits: Limits) -> Summary:
    summary, stage = Summary.empty(limits), [column.name for column in scores if column.type == STAGE]
    names = scores.names if summary.bins else [scores.names[0], *stage, *scores.names[-2:]]
    for path in sorted(shards.iterdir()):
        with pq.ParquetFile(path) as shard:
            added = shard.read(names)
            summary.add(added, partial(_place, shard, origin))
    return summary


def _place(shard: pq.ParquetFile, origin: pa.Schema, index: int) -> str:
    file, row = shard.read(origin.names).columns
    return f"{file[index]}, row {row[index]}"


def _check_out(request: Request) -> None:
    out = Path(request.out).expanduser()
    if request.out == "-" or {request.output_format, format_of(out)} - {None, "parquet"} or out.is_file():
        raise MPDError("Ray writes a folder of Parquet files. Give --out a folder's name, such as scored/.")
    if out.is_dir() and not all(map(SHARD.fullmatch, os.listdir(out))):
        raise MPDError(
            f"{out} holds files that are not mpd's shards, and is never replaced. Choose another --out."
        )
