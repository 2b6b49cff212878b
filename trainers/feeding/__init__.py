"""From samples to batches on a device, in bounded memory.

A `log` is prescanned before training, and then read in `parts` in each epoch. The first epoch
gathers the `checksum` of its later rows, and `holdout` sets some rows aside. `windows` shuffles a
stretch of it at a time, and `batches` gathers and uploads them. Each stage runs ahead of the next,
on threads. `dataset` holds a run's logs.
"""
