"""One rank's part of the tables: their configuration, their rows, and the memory for those."""
