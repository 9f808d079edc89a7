"""A cascade's curve as lines of text: a plot of agreement against speed, and tables of what it saves."""

import math

from mpd.training.distillation.cascade import Point
from mpd.training.distillation.savings import Savings
from mpd.training.distillation.stages import Curve

WIDTH, HEIGHT = 60, 11  # characters
LISTED = 6  # cascades in the table, beside the chosen one


def curve_lines(curve: Curve) -> list[str]:
    return [
        f"Agreement with the teacher on {curve.rows:,} held-out texts, against times its speed:",
        *_plot(curve),
        f"{'':8}@ chosen   . other cascades   1, 2 a student alone   - the promise of {curve.promised:g}",
        "",
        *_table(curve),
    ]


def savings_lines(savings: Savings) -> list[str]:
    facts = {
        "Local": f"{savings.local_share:.1%} of texts need no call to the LLM",
        "Agreement": f"{savings.agreement:.1%} over all texts, and at least {savings.shown_bound:.1%}",
        "Speed": f"about {float(f'{savings.speed:.2g}'):,g} texts a second in the local stages",
    }
    if right := savings.accuracy:
        facts["Accuracy"] = f"{right['cascade']:.1%} in all, against the LLM's {right['teacher']:.1%}"
    if others := sorted(item for item in savings.alternatives.items() if item[0] != savings.promised):
        facts["Or else"] = ", ".join(f"{share:.0%} local at {promise:g}" for promise, share in others)
    title = f"By cross-validation on {savings.rows:,} of the LLM's answers:"
    return [title, *(f"  {name:<11} {value}" for name, value in facts.items())]


def _plot(curve: Curve) -> list[str]:
    marked = [*((".", point) for point in curve.cascades), *_students(curve), ("@", curve.chosen)]
    lowest = min(curve.promised, *(point.agreement for _, point in marked))
    decades = max(1, math.ceil(math.log10(max(point.speed for _, point in marked))))

    def row(agreement: float) -> int:
        return round((1 - agreement) / (1 - lowest) * (HEIGHT - 1))

    def column(speed: float) -> int:
        return round(max(0, math.log10(speed)) / decades * (WIDTH - 1))

    grid = [["-" if line == row(curve.promised) else " "] * WIDTH for line in range(HEIGHT)]
    for mark, point in marked:
        grid[row(point.agreement)][column(point.speed)] = mark
    levels = [1 - (1 - lowest) * line / (HEIGHT - 1) for line in range(HEIGHT)]
    ticks = ""
    for decade in range(decades + 1):
        ticks = f"{ticks:<{column(10**decade)}}{10**decade:,}"
    lines = [f"{level:6.3f} |{''.join(cells).rstrip()}" for level, cells in zip(levels, grid, strict=True)]
    return [*lines, f"{'':7}+{'-' * WIDTH}", f"{'':8}{ticks}"]


def _table(curve: Curve) -> list[str]:
    sample = curve.cascades[:: math.ceil(len(curve.cascades) / LISTED)]
    marks = {point: mark for mark, point in [*((".", point) for point in sample), *_students(curve)]}
    marks[curve.chosen] = "@"
    lines = ["   agreement     speed   share of the texts that each stage answers"]
    for point in sorted(marks, key=lambda point: point.speed):
        shares = zip(curve.names, point.shares, strict=True)
        stages = ", ".join(f"{name} {share:.0%}" for name, share in shares if share)
        lines.append(f" {marks[point]} {point.agreement:9.3f} {point.speed:9,.1f}   {stages}")
    return lines


def _students(curve: Curve) -> list[tuple[str, Point]]:
    """Each student's own point, with its number as the mark."""
    return [(str(number), point) for number, point in enumerate(curve.students, 1)]
