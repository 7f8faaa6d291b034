"""Tables, from bytes to a `Dataset`.

`delimited`, `workbook`, `arff` and `arrow` each return a `Table` of `Column`s. The first two find their
header through `raw_table` and `header`. `column_types`, `numbers` and `dates` give each column its dtype.
`infer_schema` then assigns the `roles` of a training file's columns, or `apply_schema` matches the columns
to those of training.
"""
