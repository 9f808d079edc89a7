"""python -m benchmarks.typed_texts DATA

Accuracy on SST-2 texts as people type and paste them, with and without preparation. Writes typed_texts.jsonl.
"""

import argparse
import html
import textwrap
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.data import RESULTS, add_results, read_rows
from mpd.dataset import Dataset
from mpd.evaluation.metrics import evaluate
from mpd.inference.embedder import Embedder
from mpd.inference.model import Model
from mpd.prompts.preparation import STRIPS, Preparation
from mpd.training.settings import Settings
from mpd.training.train import train
from mpd.training.trainer import Trainer

SHOTS, TEST_ROWS = 16, 400
QUOTED = "On Mon, 3 Jun 2024, Films <films@example.com> wrote:\n> Thanks for coming!\n> Did you enjoy it?"

FORMS: dict[str, Callable[[str], str]] = {
    "clean": str,
    "no final stop": lambda text: text.rstrip(" ."),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "zero-width spaces": lambda text: text.replace(" ", " \u200b"),
    "wrapped lines": lambda text: "\r\n".join(textwrap.wrap(text, 40, break_on_hyphens=False)),
    "capitals": str.upper,
    "HTML": lambda text: f'<div class="review"><p style="margin: 0">{html.escape(text)}</p><br></div>',
    "quoted reply": lambda text: f"{text}\n\n{QUOTED}",
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="distilbert/distilroberta-base")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    rows = read_rows(args.data / "sst2", "train-13").shots(SHOTS)
    test = read_rows(args.data / "sst2", "test", limit=TEST_ROWS)
    labelled = Dataset(rows.texts, rows.labels)
    trainer = Trainer.of(train(labelled, Settings(model=args.model, device="cpu")))
    (reader,) = trainer.embedder.cached().readers

    results = {
        name: {"form": name, "changed_texts": sum(form(text) != text for text in test.texts)}
        for name, form in FORMS.items()
    }
    preparations = {"prepared": replace(reader.preparation, strip=STRIPS), "unprepared": Preparation()}
    for column, preparation in preparations.items():
        embedder = Embedder([replace(reader, preparation=preparation)])
        examples = embedder.embedded(trainer.examples)
        model = Model([replace(trainer, embedder=embedder, examples=examples).stage()])
        for name, form in FORMS.items():
            scores = model.score(list(map(form, test.texts)))
            results[name][column] = round(evaluate(test.labels, scores)["accuracy"], 4)

    print(*results.values(), sep="\n")
    (args.out / "typed_texts.jsonl").unlink(missing_ok=True)
    add_results(args.out / "typed_texts.jsonl", results.values())


if __name__ == "__main__":
    main()
