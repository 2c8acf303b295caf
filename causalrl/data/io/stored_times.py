"""The dates and durations that Stata, SAS and SPSS store as numbers with a display format."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from causalrl.data.cells import row_name
from causalrl.data.clock import DAY, stata_weeks
from causalrl.errors import DataError

Conversion = Callable[[np.ndarray], np.ndarray]
"""From stored numbers to dates or durations."""

_SAS_AND_STATA_EPOCH = np.datetime64("1960-01-01")
_SPSS_EPOCH = np.datetime64("1582-10-14")
_FIRST_DAY = np.datetime64("0001-01-01")
_LAST_DAY = np.datetime64("9999-12-31")
# The months that began just after a leap second.
_LEAPS = (
    "1972-07 1973-01 1974-01 1975-01 1976-01 1977-01 1978-01 1979-01 1980-01 1981-07 1982-07 "
    "1983-07 1985-07 1988-01 1990-01 1991-01 1992-07 1993-07 1994-07 1996-01 1997-07 1999-01 "
    "2006-01 2009-01 2012-07 2015-07 2017-01"
)


def _periods(
    counts: np.ndarray, unit: str, epoch: np.datetime64 = _SAS_AND_STATA_EPOCH
) -> np.ndarray:
    """The starts of days or months. A fraction of one is not displayed, and does not count."""
    whole = np.floor(counts.round(6))
    return epoch.astype(f"M8[{unit[-1]}]") + whole.astype(f"m8[{unit}]")


def _instants(seconds: np.ndarray, epoch: np.datetime64 = _SAS_AND_STATA_EPOCH) -> np.ndarray:
    """To the nearest second, as arithmetic on stored times leaves them a little short."""
    return epoch + np.rint(seconds).astype("m8[s]")


def _durations(seconds: np.ndarray) -> np.ndarray:
    return np.rint(1000 * seconds).astype("m8[ms]")


def _without_leaps(seconds: np.ndarray) -> np.ndarray:
    """Stata's %tC counts leap seconds, and the calendar does not."""
    midnights = (np.array(_LEAPS.split(), "M8[s]") - _SAS_AND_STATA_EPOCH).astype(float)
    leaps = midnights + np.arange(len(midnights))
    return seconds - np.searchsorted(leaps, np.rint(seconds), side="right")


# A format's name is followed by its width and decimals, or in Stata by details of display.
_WIDTH = r"\d*\.?\d*"
_ISO_8601 = "(B|E|IS|ND)8601"
_SAS_DATES = (
    "DATE|DAY|DOWNAME|JULDAY|JULDATE|JULIAN|PDJUL[GI]|MONNAME|MONTH|MONYY|YYMON|QTRR?|YEAR"
    "|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYQZ|XYYMMDD"
    "|WEEKDAT[EX]|WEEKDAY|(YY)?WEEK[UVW]|WORDDAT[EX]|HDATE|HEBDATE|MINGUO|J?NENGO|JNENGOW"
    f"|{_ISO_8601}DA|NLDATE[A-Z]*|JDATE(?!YT)[A-Z]+|[A-Z]{{3}}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)"
)
_SAS_DATETIMES = (
    "DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC|WEEKV)|JDATEYTW?|JNENGOTW?|TWMDY"
    f"|{_ISO_8601}(D[NTXZ]|LX)|NLDATM[A-Z]*|[A-Z]{{3}}DFDT"
)
_SAS_DURATIONS = (
    f"TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|{_ISO_8601}(T[MXZ]|LZ)|NLTIME|NLTIMAP|JTIME[HMSW]+"
)
_FORMATS: dict[str, dict[str, Conversion]] = {
    # %tg and %tb are left as numbers: they count the user's own periods and business days.
    "Stata": {
        "%-?tc.*": lambda ms: _instants(ms / 1000),
        "%-?tC.*": lambda ms: _instants(_without_leaps(ms / 1000)),
        "%-?t?d.*": partial(_periods, unit="D"),
        "%-?tw.*": lambda weeks: stata_weeks(np.floor(weeks) - 10 * 52),
        "%-?tm.*": partial(_periods, unit="M"),
        "%-?tq.*": partial(_periods, unit="3M"),
        "%-?th.*": partial(_periods, unit="6M"),
        "%-?ty.*": lambda years: _periods(years - 1960, unit="Y"),
    },
    "SAS": {
        f"(?i)({_SAS_DATES}){_WIDTH}": partial(_periods, unit="D"),
        f"(?i)({_SAS_DATETIMES}){_WIDTH}": _instants,
        f"(?i)({_SAS_DURATIONS}){_WIDTH}": _durations,
    },
    # WKDAY and MONTH are left as numbers: they run from 1 to 7, and from 1 to 12.
    "SPSS": {
        f"([AEJS]?DATE|QYR|MOYR|WKYR){_WIDTH}": lambda s: _periods(s / DAY, "D", _SPSS_EPOCH),
        f"(DATETIME|YMDHMS){_WIDTH}": partial(_instants, epoch=_SPSS_EPOCH),
        f"[DM]?TIME{_WIDTH}": _durations,
    },
}


def conversion(program: str, display: str | None) -> Conversion | None:
    """How to read the numbers under a display format, if it is one of dates or durations."""
    for pattern, convert in _FORMATS[program].items():
        if re.fullmatch(pattern, display or ""):
            return convert
    return None


def converted(series: pd.Series, convert: Conversion, display: str) -> pd.Series:
    """A column of stored numbers as dates or durations."""
    known = pd.to_numeric(series).dropna()
    times = convert(known.to_numpy(float).clip(-1e15, 1e15))
    if times.dtype.kind == "M":
        days = times.astype("M8[D]")
        for row in np.flatnonzero((days < _FIRST_DAY) | (days > _LAST_DAY))[:1]:
            raise DataError(
                f"Column {series.name!r} has {known.iloc[row]:.15g} in {row_name(known, row)}, "
                f"which is no date in its format, {display}. Correct the cell, or give the column "
                "the format that suits its numbers."
            )
    times = times.astype(f"{times.dtype.kind}8[ms]")
    return pd.Series(times, known.index, name=series.name).reindex(series.index)
