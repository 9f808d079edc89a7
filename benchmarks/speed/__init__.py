"""CPU speed beside the best peers. docs/speed.md gives the method."""
