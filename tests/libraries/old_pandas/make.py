"""Pickle one of each of pandas' types into `<version>.json.gz`, with what each holds. It runs on Python 3.5 too."""

import base64
import datetime
import gzip
import json
import os
import pickle
import warnings

import dateutil.tz
import numpy as np
import pandas as pd


def dates(freq="D", **options):
    return pd.date_range("2021-03-26", periods=4, freq=freq, **options)


def days():
    return pd.to_timedelta([1, 2, 3, 4], unit="D")


OFFSETS = pd.offsets
COLUMNS = {
    "floats": lambda: np.arange(4.0),
    "text": lambda: ["a", None, "c", "d"],
    "category": lambda: pd.Categorical(["a", None, "b", "a"], ordered=True),
    "cut": lambda: pd.cut([1, 2, 3, 4], [0, 2, 4]),
    "dates": dates,
    "missing dates": lambda: pd.to_datetime(["2020-01-01", None, "2020-01-03", None]),
    "zoned": lambda: dates(tz="Europe/Paris"),
    "utc": lambda: dates(tz="UTC"),
    "dateutil": lambda: dates(tz=dateutil.tz.gettz("Europe/Paris")),
    "durations": days,
    "duration range": lambda: pd.timedelta_range("1 day", periods=4, freq="2D"),
    "days": lambda: pd.period_range("2020-01-01", periods=4, freq="D"),
    "months": lambda: pd.period_range("2020-01", periods=4, freq="M"),
    "two months": lambda: pd.period_range("2020-01", periods=4, freq="2M"),
    "quarters": lambda: pd.period_range("2020-01", periods=4, freq=OFFSETS.QuarterEnd(startingMonth=3)),
    "years": lambda: pd.period_range("2020", periods=4, freq=OFFSETS.YearEnd()),
    "weeks": lambda: pd.period_range("2020-01-06", periods=4, freq="W-WED"),
    "minutes": lambda: pd.period_range("2020-01-06", periods=4, freq="5min"),
    "intervals": lambda: pd.interval_range(0, 4),
    "date intervals": lambda: pd.IntervalIndex.from_arrays(dates(), dates() + days()),
    "unsigned": lambda: pd.Index(np.arange(4, dtype="u8")),
    "nullable": lambda: pd.array([1, None, 3, 4], dtype="Int32"),
    "boolean": lambda: pd.array([True, None, False, True], dtype="boolean"),
    "string": lambda: pd.array(["a", None, "c", "d"], dtype="string"),
    "objects": lambda: [datetime.date(2020, 1, 1), datetime.time(3), pd.NaT, pd.Timestamp("2020")],
}
FREQUENCIES = {
    "hours": lambda: OFFSETS.Hour(2),
    "business days": OFFSETS.BDay,
    "business hours": OFFSETS.BusinessHour,
    "custom days": lambda: OFFSETS.CDay(holidays=["2021-03-29"]),
    "weekly": lambda: OFFSETS.Week(weekday=2),
    "week of month": lambda: OFFSETS.WeekOfMonth(week=1, weekday=2),
    "month ends": OFFSETS.MonthEnd,
    "month starts": OFFSETS.MonthBegin,
    "half months": lambda: OFFSETS.SemiMonthEnd(day_of_month=10),
    "quarter ends": lambda: OFFSETS.QuarterEnd(startingMonth=2),
    "year starts": lambda: OFFSETS.YearBegin(month=4),
    "date offset": lambda: pd.DateOffset(months=2, days=1),
}
VALUES = {
    "timestamp": lambda: pd.Timestamp("2020-01-02 03:04:05.000000006"),
    "zoned timestamp": lambda: dates(tz="Europe/Paris")[3],
    "timedelta": lambda: pd.Timedelta(1234567),
    "period": lambda: pd.Period("2020-03", "M"),
    "quarter": lambda: pd.Period("2020-03", OFFSETS.QuarterEnd(startingMonth=2)),
    "interval": lambda: pd.Interval(0, 1, "left"),
    "nat": lambda: pd.NaT,
    "na": lambda: pd.NA,
    "multiindex": lambda: pd.DataFrame({"x": [1, 2]}, pd.MultiIndex.from_arrays([["a", "b"], dates()[:2]])),
    "mixed frame": lambda: pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5], "c": ["x", "y"], "d": [3, 4]}),
    "empty frame": pd.DataFrame,
}
for _name, _make in COLUMNS.items():
    VALUES["series of " + _name] = lambda make=_make: pd.Series(make(), name="s")
    VALUES["frame of " + _name] = lambda make=_make: pd.DataFrame({"c": make()})
    VALUES["index of " + _name] = lambda make=_make: pd.Series(np.arange(4), pd.Index(make(), name="i"))
for _name, _make in FREQUENCIES.items():
    VALUES["every " + _name] = lambda make=_make: pd.Series(np.arange(4), dates(make()))


def contents(value):
    """Return what a value holds, in terms that every release gives alike."""
    if isinstance(value, pd.DataFrame):
        return [contents(value.index), [[name, contents(value[name])] for name in sorted(value)]]
    if isinstance(value, pd.Series):
        return [value.name, contents(value.index), contents(list(value))]
    if isinstance(value, pd.Index):
        step = None if getattr(value, "freq", None) is None else value[0] + value.freq
        return [list(value.names), contents(list(value)), contents(step)]
    if isinstance(value, (list, tuple)):
        return [contents(item) for item in value]
    if type(value).__name__ == "Interval":
        return [contents(value.left), contents(value.right), value.closed]
    if pd.isnull(value):
        return None
    if isinstance(value, pd.Period):
        return [str(value.start_time), str((value + 1).start_time)]
    return value.value if isinstance(value, pd.Timedelta) else str(value)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    made = {}
    for name, make in VALUES.items():
        try:
            value = make()
            made[name] = base64.b64encode(pickle.dumps(value, 4)).decode(), contents(value)
        except Exception:  # this release has no such type
            continue
    with gzip.GzipFile(os.path.join(os.path.dirname(__file__), pd.__version__ + ".json.gz"), "wb", mtime=0) as file:
        file.write(json.dumps(made, sort_keys=True).encode())
