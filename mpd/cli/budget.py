"""The flags of a speed budget, and the frontier that `mpd train` then prints."""

import argparse

from mpd.inference.model import Model
from mpd.training.budget import frontier_lines


def add_budget_options(parser: argparse.ArgumentParser) -> None:
    about = "The most accurate classifier that is this fast here. Add --unlabelled, so that it can distil."
    add = parser.add_argument_group("a speed budget", about).add_argument
    add("--speed", type=float, metavar="N", help="texts a second, in large batches")
    add("--latency", type=float, metavar="MS", help="milliseconds for one text alone, for 95%% of texts")


def print_frontier(model: Model) -> None:
    if records := (choices := model.first.choices).get("frontier"):
        print(f"What a budget buys on this machine. Yours is {choices['budget']}:")
        print(*frontier_lines(records), "", sep="\n")
