"""The HTTP server behind `mpd serve`. `running` starts it, and docs/architecture.md follows a request."""
