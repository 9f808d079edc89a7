"""Batch scoring for `mpd score`: `local` runs on one machine, and `ray_engine` on a Ray cluster."""
