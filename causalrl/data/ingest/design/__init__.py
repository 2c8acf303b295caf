"""A study's design: where follow-up ends, when there is a decision, and what exists when.

This is the one place that reads a design from a table's blanks. It draws a conclusion only where no
other reading is plausible. Otherwise it refuses, and names the keyword or the edit for each.
"""

from causalrl.data.ingest.design.settling import settle
from causalrl.data.ingest.design.stages import Stages, steps_given

__all__ = ["Stages", "settle", "steps_given"]
