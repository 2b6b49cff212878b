"""From files to samples.

`finding` lists them, and `files` opens them. An object in a store is read in `ranges`.

`text` (with `decoding`) finds their lines. `blocks` tells a file's format, and has `delimited`
(with `header`), `tokens`, `json_lines`, `parquet` or `arrow_files` cut it into blocks, which any
thread can parse into `cells`. The last three share `arrow_cells`. `partitions` adds the columns
that folders name, and `other_formats` refuses what is not read. By a `schema`, which follows the
user's `hints`, `encode` makes `samples` of cells.

Columns that are `in_memory` join in once their `values` are cells. The loops over rows are in
`csrc/reader`.
"""
