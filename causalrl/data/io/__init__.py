"""From a file to a table.

`table_file` picks the reader by suffix: `files` for delimited text, `workbooks` for Excel, and
`typed` for Parquet, Stata, SAS and SPSS, with their `value_labels` and `stored_times`.
"""
