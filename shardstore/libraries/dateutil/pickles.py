"""dateutil's zones have names in lower case, as functions do. They are Records until a time uses them."""

from ...sources.unpickle.standins import Maker

MAKERS: dict[str, Maker] = {
    **{
        f"dateutil.{module}.{name}": lambda load, *args, name=name: load.record(f"dateutil.tz.{name}", "new", ())
        for module in ("tz", "tz.tz")
        for name in ("tzutc", "tzoffset", "tzlocal", "tzfile", "tzrange", "tzstr", "_ttinfo")
    },
    "dateutil.zoneinfo.gettz": lambda load, key: load.call(load.named("zoneinfo.ZoneInfo._unpickle"), (key,)),
}
