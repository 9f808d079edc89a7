"""Accuracy on public few-shot tasks: the paper's tables, ablations and baselines."""
