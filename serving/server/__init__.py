"""`mpd serve`. A request passes the `gate`, then one of the `*_routes`, the `service` and the `batcher`."""
