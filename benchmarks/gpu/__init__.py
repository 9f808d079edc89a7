"""Every GPU check and benchmark: `python -m benchmarks.gpu`."""

import mpd

mpd.__path__.append(mpd.__path__[0] + "/..")
