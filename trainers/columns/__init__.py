"""What a log's columns mean, and whether later files still mean the same.

`infer` guesses a schema from a `sample` of the first rows, by the rules in `label`, `lists`,
`times` and `names`, and refuses `leaks`. A `schema_file` takes the place of all that.

`forms` records how the first file writes each column's ids, from an `excerpt` of it. `later_files`
has each column of the others `compared` with that, for `changes` and for `misplaced` ids, and
`unknown` counts the ids that a model has no row for. A server compares only the columns that a
`screen` picks out. `id_rows` finds the keys of an id that somebody has typed. `dates` and
`spellings` know the ways in which one value is written.
"""
