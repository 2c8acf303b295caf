"""Tables and arrays to validated `Trajectories`, and back."""

from causalrl.data.clock import Clock
from causalrl.data.column import Column
from causalrl.data.reading import read, read_table
from causalrl.data.schema import Schema
from causalrl.data.trajectories import Trajectories, histories
from causalrl.data.writing import atomic, write_table

__all__ = [
    "Clock",
    "Column",
    "Schema",
    "Trajectories",
    "atomic",
    "histories",
    "read",
    "read_table",
    "write_table",
]
