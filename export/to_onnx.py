"""`python export/to_onnx.py [MODEL|DIR] [--out DIR] [--precision P]` is `mpd export`."""

import sys

if __name__ == "__main__":
    from mpd.cli import main

    raise SystemExit(main(["export", *sys.argv[1:]]))
