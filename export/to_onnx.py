"""`python export/to_onnx.py [MODEL|DIR] [--out DIR] [--precision P]` is `mpd export`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)  # the checkout, rather than this folder
    from mpd.cli import main

    raise SystemExit(main(["export", *sys.argv[1:]]))
