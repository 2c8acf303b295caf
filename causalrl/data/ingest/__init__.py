"""From a table to a validated cohort.

`intake` runs the steps. `tidying`, `wide` and `codes` give a row for each visit. `grid` puts the
rows at their steps, on the clock that `spacing` or `row_order` finds. `infer` gives the columns
their types, and `design` reads the study's design from the blanks. `row_checks`, `checks` and
`suspects` refuse what could mean two things. `spelling` and `dates` read cells that a file holds
as text.
"""
