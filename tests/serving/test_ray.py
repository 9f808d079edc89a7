"""`mpd score --engine ray`, on a real Ray with two workers on loopback."""

import importlib.util
import ipaddress
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.scoring import score_command
from mpd import MPDClassifier
from mpd.cli import main
from mpd.errors import MPDError
from mpd.serving.batch.ray_cluster import API_SERVER, ClusterOptions, ray_session
from mpd.serving.batch.ray_engine import shard_rows
from mpd.serving.batch.ray_workers import Plan, ShardScorer, measure_speed
from mpd.serving.batch.request import Request
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.tables.sources import find_sources
from tests import tiny
from tests.hosted_support import FaultyProxy, chat_url
from tests.stored_folders import joined, with_stage

pytestmark = pytest.mark.slow

RAY = ["--engine", "ray", "--workers", "2", "--threads", "1"]


CLUSTER = """
import json, os, sys
from mpd.serving.batch.ray_cluster import ray_session
with ray_session(cpus=2) as ray:
    print(json.dumps([ray.get_runtime_context().gcs_address, os.environ.get("RAY_AUTH_MODE")]), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module", autouse=True)
def workers_keep_their_priority():
    """Ray lowers it, and they would then starve beside other work."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_worker_niceness", "0")
        yield


@pytest.fixture(scope="module")
def cluster():
    """A Ray that is already running: the flags and environment with which to join it, and its process."""
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as head:
        address, mode = json.loads(next(line for line in head.stdout if line.startswith(b'["')))
        assert address.startswith("127.0.0.1:")
        environment = os.environ | ({"RAY_AUTH_MODE": mode} if mode else {})
        yield [*RAY, "--ray-address", address], environment, psutil.Process(head.pid)


def wait_for_shards(process, out, count):
    deadline = time.monotonic() + 300
    while len(shards := list(out.with_suffix(".partial").glob("_work/shards/*"))) < count:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    return shards


def addresses(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                yield from (
                    end.ip.removeprefix("::ffff:") for end in (connection.laddr, connection.raddr) if end
                )


def test_ray_gives_the_local_result_after_the_driver_and_a_worker_are_killed(tiny_folder, tmp_path, cluster):
    """The first run starts its own Ray. The second joins a cluster, and goes on from the first's shards."""
    frame = pd.DataFrame({"id": [f"{row:05d}" for row in range(9000)], "text": tiny.examples(3000)[0]})
    frame.loc[7, "text"] = ""
    (source := tmp_path / "in").mkdir()
    frame[:8000].to_csv(source / "a.csv", index=False)
    frame[8000:].to_csv(source / "b.csv.gz", index=False)
    assert main(["score", str(tiny_folder), str(source), "--out", str(tmp_path / "local.parquet")]) == 0
    command = score_command(tiny_folder, source, out := tmp_path / "out", *RAY)

    with subprocess.Popen(command) as first:
        early = {shard.name: shard.stat().st_mtime_ns for shard in wait_for_shards(first, out, 2)}
        family = psutil.Process(first.pid).children(recursive=True)
        ips, commands = set(addresses(family)), [" ".join(process.cmdline()) for process in family]
        first.kill()
    assert ips and all(ipaddress.ip_address(ip).is_loopback for ip in ips)
    assert not any("dashboard/dashboard.py" in command for command in commands)  # it calls metadata services
    assert not out.exists()
    psutil.wait_procs(family, timeout=10)
    before = len(list(tmp_path.glob("out.partial/_work/shards/*")))

    flags, environment, head = cluster
    with subprocess.Popen(command + flags, env=environment, stderr=subprocess.PIPE, text=True) as second:
        wait_for_shards(second, out, before + 2)
        family = head.children(recursive=True)
        workers = [process for process in family if "ShardScorer" in " ".join(process.cmdline())]
        assert len(workers) == 2
        workers[0].kill()
        assert len(list(tmp_path.glob("out.partial/_work/shards/*"))) < 14  # of 17, so work was left
        said = second.communicate(timeout=300)[1]
    assert second.returncode == 0, said
    assert "Wrote 9,000 rows" in said and "a.csv, row 9: 'the text is empty'" in said

    local, sharded = pd.read_parquet(tmp_path / "local.parquet"), pd.read_parquet(out)
    assert list(sharded) == [*local, "source_file", "source_row"]
    pd.testing.assert_frame_equal(sharded[list(local)], local, check_exact=True)
    assert (
        sharded["source_file"].tolist() == [str(source / "a.csv")] * 8000 + [str(source / "b.csv.gz")] * 1000
    )
    assert sharded["source_row"].tolist() == [*range(2, 8002), *range(2, 1002)]
    assert all((out / name).stat().st_mtime_ns == written for name, written in early.items())


def test_a_cascade_of_pairs_with_novelty_and_a_workers_error(tiny_pair_folder, tmp_path, cluster):
    flags, environment, _ = cluster
    pairs, model = tiny.pair_examples(2)[0], load_classifier(tiny_pair_folder)
    pd.DataFrame(pairs, columns=["text", "text2"]).to_parquet(source := tmp_path / "in.parquet")
    (out := tmp_path / "out").mkdir()
    (out / "part-000009-000000.parquet").write_text("from an earlier run")
    folder = tmp_path / "classifier"
    command = score_command(folder, source, out, "--overwrite", "--max-novelty", "0.5", *flags)

    bare = model.without_rows()
    save_classifier(with_stage(bare, novelty=None), folder)
    failed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert failed.returncode == 1 and "Traceback" not in failed.stderr
    assert "can't measure novelty" in failed.stderr
    assert os.listdir(out) == ["part-000009-000000.parquet"]

    cascade = joined(model, sorted(model.space.margin(model.score(pairs).probabilities))[3], model)
    save_classifier(cascade, folder, overwrite=True)
    said = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert "(stage 2)" in said, said
    expected, found = cascade.score(pairs, novelty=True), pq.read_table(out).to_pydict()
    assert (found["prediction"], found["stage"]) == (
        expected.labels(max_novelty=0.5),
        expected.stage.tolist(),
    )


def test_the_patched_method_is_rays_only_way_to_its_api_server():
    """Read from Ray's source, so that nothing is started if the patch would miss."""
    root = Path(importlib.util.find_spec("ray").origin).parent
    sources = {path.name: path.read_text(encoding="utf-8") for path in (root / "_private").glob("*.py")}
    method = API_SERVER.rpartition(".")[2]
    calls = [(name, owner) for name in sources for owner in re.findall(rf"(\w+)\.{method}\(", sources[name])]
    assert sorted(calls) == [("node.py", "self"), ("node.py", "services")]
    starters = [
        body.split("(")[0] for body in sources["services.py"].split("\ndef ") if '"dashboard.py"' in body
    ]
    assert starters == [method]
    assert "execution_no_progress_timeout_s" in (root / "data/context.py").read_text(encoding="utf-8")


def test_a_ray_without_that_method_is_not_started(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("mpd.serving.batch.ray_cluster.API_SERVER", f"{API_SERVER}_elsewhere")
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("Ray was started"))
    with pytest.raises(MPDError, match="--ray-address"), ray_session():
        pass


def test_a_hosted_model_is_not_timed_and_gets_the_timeout(tmp_path):
    tiny.write_rows(source := tmp_path / "in.jsonl", *tiny.examples(2))
    request = Request(source=str(source), out="scored", api_timeout=7)
    with FaultyProxy(chat_url()) as proxy:
        MPDClassifier(api=proxy.url, llm="m").fit(classes=["a", "b"]).save(folder := tmp_path / "llm")
        fingerprint, sources = load_classifier(folder).fingerprint, find_sources(str(source), request.options)
        plan = Plan(folder, 1, 0, fingerprint, False, request, sources, None, pa.schema([]), None, 0, None)
        assert measure_speed(plan) > 0 and len(proxy.answered) == 1  # that of training
    assert ShardScorer(plan).scorer.model.first.hosted.endpoint.timeout == 7


def test_a_shard_is_about_a_minute_of_work():
    assert [shard_rows(10**8, 64, pace) for pace in (0.001, 0.5, 6, 50_000)] == [1, 30, 360, 32_768]
    assert shard_rows(1600, 2, 50_000) == 100


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [("in.csv", "out.csv", "folder of Parquet"), ("in.csv", "mine", "never replaced"), ("-", "out", "pipe")],
)
def test_what_ray_cannot_do_is_refused_before_it_starts(
    tiny_folder, tmp_path, monkeypatch, capsys, source, out, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("text\nsoup\n")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis.txt").write_text("years of work")
    assert main(["score", str(tiny_folder), source, "--out", out, "--overwrite", *RAY]) == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "mine/thesis.txt").exists()


@pytest.mark.parametrize(
    ("pool", "precision", "expected"),
    [
        (ClusterOptions(), "int8", (8, 4, 0)),
        (ClusterOptions(workers=16), "int8", (16, 2, 0)),
        (ClusterOptions(threads=1), "int8", (32, 1, 0)),
        (ClusterOptions(), "fp16", (2, 4, 1)),
        (ClusterOptions(gpus=0.5), "fp16", (4, 4, 0.5)),
        (ClusterOptions(address="auto", workers=100, threads=2), "int8", (100, 2, 0)),
    ],
)
def test_workers_fill_the_cluster(pool, precision, expected):
    assert pool.sized([{"CPU": 32, "GPU": 2}], precision == "fp16") == expected


def test_each_worker_fits_on_one_machine():
    nodes = [{"memory": 1}, *[{"CPU": 2}] * 8]  # a head that does no work, and small machines
    assert ClusterOptions().sized(nodes, False) == (8, 2, 0)
    assert ClusterOptions(workers=2).sized(nodes, False) == (2, 2, 0)
    assert ClusterOptions().sized([*nodes, {"CPU": 6, "GPU": 2}], True) == (2, 3, 1)
    with pytest.raises(MPDError, match="0 would fit"):
        ClusterOptions(threads=4).sized(nodes, False)


@pytest.mark.parametrize(
    "pool", [ClusterOptions(device="cuda"), ClusterOptions(workers=3), ClusterOptions(threads=3)]
)
def test_workers_that_could_never_start_are_refused(pool):
    with pytest.raises(MPDError, match="too few"):
        pool.sized([{"CPU": 2}], False)


def test_scoring_on_ray_fails_if_every_row_does(tiny_folder, tmp_path, cluster):
    flags, environment, _ = cluster
    (source := tmp_path / "in.csv").write_text("id,text\n1,\n2, \n")
    command = score_command(tiny_folder, source, tmp_path / "out", *flags)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "No row could be scored, of 2" in done.stderr
    assert os.listdir(tmp_path) == ["in.csv"]
