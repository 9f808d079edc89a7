"""Scoring tables of any size: `local` on one machine, `ray_engine` on many. `mpd score` is the interface."""
