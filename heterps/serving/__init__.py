"""The embedding server, and its client. Only the server needs the `serve` extra."""
