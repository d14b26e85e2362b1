"""One module for each kind of measurement, with `WORKLOADS`, `measure(run, workload)` and `details(results)`."""

from . import busy, closure, convert, epochs, latency, orders, scaling, small, startup

SECTIONS = {
    "epochs": epochs,
    "closure": closure,
    "busy": busy,
    "orders": orders,
    "convert": convert,
    "startup": startup,
    "scaling": scaling,
    "small": small,
    "latency": latency,
}
