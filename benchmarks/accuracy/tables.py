"""The raw rows as Markdown: means over splits, a column for each task."""

from collections import defaultdict
from statistics import mean
from typing import Any

# For each measure, its factor and its decimals.
MEASURES = {
    **dict.fromkeys(("accuracy", "accuracy_alone", "other_found", "micro_f1", "gain"), (100, 1)),
    "calibration_error": (1, 3),
    "train_seconds": (1, 1),
}


def print_tables(rows: list[dict[str, Any]], nine: list[str]) -> None:
    others = list(dict.fromkeys(row["task"] for row in rows if row["task"] not in nine))
    for measure, (scale, digits) in MEASURES.items():
        for tasks in nine, others:
            cells = defaultdict(lambda: defaultdict(list))
            for row in rows:
                if row["task"] in tasks and measure in row:
                    cells[row["shots"], row["method"]][row["task"]].append(scale * row[measure])
            if cells:
                print(f"\n| Shots | {measure} | {' | '.join(tasks)} | Mean |\n{'| --- ' * (len(tasks) + 3)}|")
            for (shots, method), found in sorted(cells.items(), key=lambda item: item[0][0]):
                means = [mean(found[task]) if found[task] else None for task in tasks]
                means.append(None if None in means else mean(means))
                print(f"| {shots} | {method} |", *("|" if m is None else f"{m:.{digits}f} |" for m in means))
