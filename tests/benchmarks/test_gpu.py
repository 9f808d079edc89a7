"""The one command that checks and times a GPU, rehearsed."""

import json
from pathlib import Path

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import suite
from mpd.encoders.cuda.encoder import ENGINES
from tests.gpu_support import without_gpu

pytestmark = without_gpu


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    monkeypatch.setenv("MPD_CUDA_REHEARSAL", "1")  # so that the command's own setting is undone

    def rehearse(*flags):
        status = command.main(["--rehearse", "--out", str(tmp_path / "rows"), *flags])
        return status, [json.loads(line) for line in (tmp_path / "rows").read_text().splitlines()]

    return rehearse


@pytest.mark.slow
def test_it_checks_and_times_every_part_and_names_what_it_skips(rehearse, capsys):
    status, rows = rehearse("--minutes", "60")
    assert status == 0 and "Skipped CUDA graphs" in capsys.readouterr().out
    assert {row["engine"] for row in rows if row["stage"] == "path checks" and row.get("ok")} == set(ENGINES)
    timed = {row["contender"] for row in rows if row.get("texts_per_s") or row.get("p50_us")}
    assert {"mpd", "POT", "mpd, torch", "mpd, onnxruntime", "transformers, plain"} <= timed
    assert any(row.get("requests_per_s") and row["ok"] for row in rows)


@pytest.mark.slow
def test_a_broken_engine_fails_the_run_even_when_the_time_is_up(rehearse, monkeypatch):
    def broken(*arguments):
        raise RuntimeError("no kernel image")

    monkeypatch.setitem(ENGINES, "torch", broken)
    status, rows = rehearse("--only", "path", "--minutes", "0")
    assert status == 1 and [row["engine"] for row in rows if row.get("ok") is False] == ["torch"]
    assert any("time was up" in row.get("why", "") for row in rows) and not any("p50_ms" in r for r in rows)


def test_with_no_gpu_it_points_to_the_rehearsal(capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main([])
    assert "--rehearse" in capsys.readouterr().err


def test_the_test_files_that_it_names_exist():
    assert all((Path(__file__).parents[2] / file).is_file() for file in suite.TESTS)
