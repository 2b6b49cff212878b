"""Where a table group's rows are: in slots on the device, in slots on the host, or on disk."""
