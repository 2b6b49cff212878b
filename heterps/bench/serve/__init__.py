"""The embedding server, beside its HTTP stack alone and beside Redis."""
