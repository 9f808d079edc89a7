"""One way to read and write tables, for every command."""

from mpd.tables.examples import Examples, read_examples
from mpd.tables.options import TableOptions

__all__ = ["Examples", "TableOptions", "read_examples"]
