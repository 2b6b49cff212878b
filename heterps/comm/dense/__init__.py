"""The allreduce for dense tensors."""
