"""Statement logging, tracing and the check for unplanned scatters."""
