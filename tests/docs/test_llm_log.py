"""The how-to in docs/llm-log.md runs as it stands, with tiny models and llama.cpp in place of the LLM."""

import json
import re
import shlex
from pathlib import Path

import pytest

from benchmarks.serving.servers import mpd_server, wait_until
from tests.hosted_support import FaultyProxy, chat_url
from tests.serving_support import classify
from tests.training.test_from_log import traffic, write_log

PAGE = (Path(__file__).parents[2] / "docs/llm-log.md").read_text("utf-8")
LOCAL, CASCADE, SERVE = (
    shlex.split(line) for line in re.findall(r"^mpd ((?:distill|serve) .*)", PAGE, re.MULTILINE)
)
(PYTHON,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.slow
def test_from_a_log_to_a_served_cascade(mpd, tiny_defaults, tmp_path):
    write_log("log.jsonl")
    mpd(*LOCAL)
    texts = traffic(60, 1)[0]
    exec(PYTHON, names := {"texts": texts, "ask_llm": lambda text: "asked"})
    assert 0 < names["labels"].count("asked") < 40 and "calls" in Path("savings.html").read_text()

    with FaultyProxy(chat_url()) as llm:
        mpd(*(llm.url if "://" in word else word for word in CASCADE))
        assert not llm.asked
        flags = (tmp_path / word if word[0].isalpha() else word for word in SERVE[1:])  # it runs elsewhere
        with mpd_server(*flags) as server:
            results = classify(server, texts).json()["results"]
            assert [one["label"] if one["stage"] == 1 else "asked" for one in results] == names["labels"]
            assert all(one["label"] for one in results) and server.metric("mpd_audit_promise") == 0.95
            handed_on = {text for text, one in zip(texts, results, strict=True) if one["stage"] > 1}
            wait_until(lambda: Path("served.jsonl").read_text().count("\n") >= len(handed_on))
    assert handed_on <= {json.loads(line)["text"] for line in Path("served.jsonl").read_text().splitlines()}
