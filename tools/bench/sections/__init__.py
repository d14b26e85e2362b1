"""One module for each kind of measurement, with `WORKLOADS`, `measure(run, workload)` and `details(results)`."""

from . import (
    busy,
    calls,
    closure,
    convert,
    cuts,
    epochs,
    feeding,
    fields,
    latency,
    orders,
    scaling,
    small,
    startup,
    unshared,
)

SECTIONS = {
    "epochs": epochs,
    "closure": closure,
    "busy": busy,
    "orders": orders,
    "cuts": cuts,
    "calls": calls,
    "unshared": unshared,
    "feeding": feeding,
    "convert": convert,
    "fields": fields,
    "startup": startup,
    "scaling": scaling,
    "small": small,
    "latency": latency,
}
