"""python -m benchmarks.hosted DATA URL

The accuracy of training on all-MiniLM-L6-v2 behind an embeddings endpoint, beside the same model run here.
Writes hosted.jsonl.
"""

import argparse
from pathlib import Path

from benchmarks.data import RESULTS, add_results, read_rows
from mpd import MPDClassifier
from mpd.training.settings import SMALL_SENTENCE_MODEL

TASKS = {"trec": 16, "sst2": 16, "banking77": 8}  # with their shots
TEST_ROWS = 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("url")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args, results = parser.parse_args(), []
    for task, shots in TASKS.items():
        rows, test = read_rows(args.data / task, "train-13").shots(shots), read_rows(args.data / task, "test")
        texts, labels = test.texts[:TEST_ROWS], test.labels[:TEST_ROWS]
        local, hosted = (
            MPDClassifier(model=SMALL_SENTENCE_MODEL, api=api).fit(rows.texts, rows.labels)
            for api in (None, args.url)
        )
        result = {
            "task": task,
            "shots": shots,
            "local": local.score(texts, labels),
            "hosted": hosted.score(texts, labels),
            "instructions": hosted.choices_["instructions"],
        }
        results.append(result)
        print(result, flush=True)
    (args.out / "hosted.jsonl").unlink(missing_ok=True)
    add_results(args.out / "hosted.jsonl", results)


if __name__ == "__main__":
    main()
