"""CPU speed beside the best peers. docs/benchmarks.md gives the method."""
