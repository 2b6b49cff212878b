"""From files to samples.

`files` finds and opens them, and `text` (with `decoding`) finds their lines. `blocks` tells a
file's format, and has `delimited` (with `header`), `tokens` or `parquet` cut it into blocks, which
any thread can parse into `cells`. `infer` guesses a `schema` from those, by which `encode` makes
`samples`. The loops over rows are in `csrc/reader`.
"""
