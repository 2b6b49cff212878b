"""The click-through-rate trainer behind `heterps train`, built on the public names of heterps.

Text becomes cells (`delimited`), cells become keys (`schema`, `encode`, `keys`), keys are held in
a `ClickLog` (`clicklog`), and a model (`models`) learns from its batches (`loop`). `run` joins
these, and shows its progress (`display`).

Each rank holds a part of the samples (`share`), and the ranks read the files together (`lockstep`).
One process is a job of one rank.

A run starts anew or from a checkpoint (`origin`), and saves (`keeper`) its `learner` with a
`record` of itself into a `folder`. A signal stops it between two steps (`lookout`).

With `budgets`, a run first claims its `scratch` space, and at the end reports its `tiers`.
"""
