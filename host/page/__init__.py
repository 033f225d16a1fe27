"""The server side of the page extension: routes, run summaries and the measurement against stock."""
