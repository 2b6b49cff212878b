"""What a log's columns mean, and whether later files still mean the same.

`infer` guesses a schema from a `sample` of the first rows, by the rules in `label`, `lists`,
`times` and `names`, and refuses `leaks`. A `schema_file` takes the place of all that.

`forms` records how the first file writes each column's ids, from an `excerpt` of it. `later_files`
looks for `changes` in the others, and `unknown` counts their ids that a model has no row for.
`id_rows` finds the keys of an id that somebody has typed. Both know an id's other `spellings`.
"""
