"""The table in a file that records its columns' types: Parquet, Stata, SAS or SPSS."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data.cells import TRUTHS, as_written, folded, is_number, plain
from causalrl.data.clock import stata_weeks
from causalrl.data.dates import is_time
from causalrl.data.files import Wanted, damaged
from causalrl.data.infer import is_missing_label
from causalrl.data.writing import LEVELS
from causalrl.errors import listing, warn

PARQUET = ".parquet", ".pq"
READERS = {
    ".dta": ("a Stata file", "read_dta"),
    ".sas7bdat": ("a SAS file", "read_sas7bdat"),
    ".xpt": ("a SAS transport file", "read_xport"),
    ".sav": ("an SPSS file", "read_sav"),
    ".zsav": ("an SPSS file", "read_sav"),
    ".por": ("a portable SPSS file", "read_por"),
}
_STATA_UNITS = {"%tc": "ms", "%td": "D", "%d": "D", "%tm": "M", "%tq": "3M", "%th": "6M"}
_NO_ANSWER = re.compile(
    r"refus(ed|al)|declined|skipped|dk|(don.?t|do not) know|inapplicable|no (answer|response|data)"
    r"|not (known|answered|applicable|asked|available|recorded|done|assessed|measured)"
    r"|missing\b.*|unknown|\?"
)

Labels = Mapping[Any, str]
"""The value labels of a column, by its stored numbers."""
Meaning = Callable[[pd.Series, Labels], pd.Series]


def _wanted_columns(frame: pd.DataFrame, positions: Mapping[str, int]) -> pd.DataFrame:
    frame = frame.iloc[:, list(positions.values())].set_axis(list(positions), axis=1)
    return frame.set_axis(range(1, len(frame) + 1))


def parquet_table(path: Path, wanted: Wanted) -> pd.DataFrame:
    try:
        frame = pd.read_parquet(path)
    except (ValueError, OSError) as error:
        raise damaged("a Parquet file", error) from None
    for name, (levels, ordered) in frame.attrs.pop(LEVELS, {}).items():
        if name in frame:
            frame[name] = _with_levels(frame[name], levels, ordered)
    frame = frame.reset_index([n for n in frame.index.names if n is not None and n not in frame])
    return _wanted_columns(frame, wanted.positions(list(frame.columns))).apply(as_written)


def _with_levels(series: pd.Series, levels: list, ordered: bool) -> pd.Series:
    """A Categorical as `write_table` noted it, unless the column has been edited since."""
    places = {spelling: k for k, level in enumerate(levels) for spelling in (str(level), level)}
    codes = series.astype(object).map(places)
    if (codes.isna() & series.notna()).any():
        return series
    labels = pd.Categorical.from_codes(codes.fillna(-1).astype(int), levels, ordered)
    return pd.Series(labels, series.index)


def labelled_table(
    path: Path, wanted: Wanted, encoding: str | None, meaning: Callable[[str], Meaning]
) -> pd.DataFrame:
    """A Stata, SAS or SPSS file. `meaning` says how each column's value labels are to be used."""
    import pyreadstat

    kind, reader = READERS[path.suffix.lower()]
    stata, read = reader == "read_dta", getattr(pyreadstat, reader)
    options = {"encoding": encoding} if encoding and reader != "read_por" else {}
    try:
        header = read(path, metadataonly=True, **options)[1].column_names
        stored = {name: header[k] for name, k in wanted.positions(header).items()}
        # pyreadstat knows only some of Stata's date formats.
        frame, about = read(
            path, usecols=list(stored.values()), disable_datetime_conversion=stata, **options
        )
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise damaged(kind, error) from None
    frame = _wanted_columns(frame, {name: frame.columns.get_loc(x) for name, x in stored.items()})
    for name, own in stored.items():
        series, labels = frame[name], about.variable_value_labels.get(own, {})
        storage, form = about.readstat_variable_types[own], about.original_variable_types[own]
        if storage == "float":
            series = as_written(series.astype("float32"))
            labels = {float(str(np.float32(x))): text for x, text in labels.items() if x != str(x)}
        if stata and storage != "string":
            series = _stata_dates(pd.to_numeric(series), form or "")
        elif series.dtype.kind == "f" and (series.dropna() % 1 == 0).all():
            series = series.convert_dtypes()  # SAS and SPSS store every number as a decimal.
        frame[name] = meaning(name)(series, labels) if labels else series
    return frame


def _stata_dates(series: pd.Series, form: str) -> pd.Series:
    """Stata counts days, weeks, months and so on from 1960. A year is its own number."""
    form, known = form.replace("%-", "%").lower(), series.dropna()
    unit = _STATA_UNITS.get(form[:3]) or _STATA_UNITS.get(form[:2])
    if unit:
        dates = np.datetime64("1960-01") + known.to_numpy(int).astype(f"m8[{unit}]")
    elif form.startswith("%tw"):
        dates = stata_weeks(known.to_numpy(float) - 10 * 52)
    elif form.startswith("%ty"):
        dates = (known.to_numpy(int) - 1970).astype("M8[Y]")
    else:
        return series
    return pd.Series(dates.astype("M8[ms]"), known.index).reindex(series.index).rename(series.name)


def _names(series: pd.Series, labels: Labels) -> dict[Any, Any]:
    """Each stored value's label, if it has one. Two that share a label stay two."""
    present = sorted(x for x in map(plain, series.dropna().unique()) if x != "")
    uses = Counter(labels[x] for x in present if x in labels)
    return {
        x: x if x not in labels else labels[x] if uses[labels[x]] == 1 else f"{labels[x]} ({x})"
        for x in present
    }


def _all_labelled(series: pd.Series, labels: Labels) -> bool:
    return bool(series.dropna().isin([*labels, ""]).all())


def as_labels(series: pd.Series, labels: Labels) -> pd.Series:
    """For a group or an action. Value labels name the levels, but do not claim an order."""
    names = _names(series, labels)
    named = series.astype(object).map(names).astype(object)
    if not _all_labelled(series, labels) and any(map(is_missing_label, names.values())):
        return named  # Numbers, with a label on a code for missing.
    return named.astype(pd.CategoricalDtype(pd.Index(list(dict.fromkeys(names.values())))))


def as_numbers(series: pd.Series, labels: Labels) -> pd.Series:
    """The stored numbers, less those whose label says that there was no answer."""
    codes = {
        x: s for x, s in labels.items() if is_missing_label(s) or _NO_ANSWER.fullmatch(folded(s))
    }
    if (blank := series.isin(list(codes))).any():
        found = {x: text for x, text in codes.items() if (series == x).any()}
        warn(
            f"In column {series.name!r}, {blank.sum():,} cells hold {listing(map(plain, found))}, "
            f"labelled {listing(found.values())}. They count as missing."
        )
    return series.mask(blank) if blank.any() else series


def as_measurement(series: pd.Series, labels: Labels) -> pd.Series:
    """Labels if every value has one. A score that has them only here and there stays a score."""
    return (as_labels if _all_labelled(series, labels) else as_numbers)(series, labels)


@dataclass(frozen=True)
class Spelt:
    """Where a label is the value spelt out, as "Yes" or "Week 4" is, the number is only a code."""

    spells: Callable[[str], bool]

    def __call__(self, series: pd.Series, labels: Labels) -> pd.Series:
        series = as_numbers(series, labels)
        used = [labels.get(x) for x in series.dropna().unique()]
        if not all(text is not None and self.spells(text) for text in used):
            return series
        return series.astype(object).map(labels).astype(object)


def _is_amount(text: str) -> bool:
    return folded(text) in TRUTHS or is_number(text)


as_amounts, as_times = Spelt(_is_amount), Spelt(is_time)
