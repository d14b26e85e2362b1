"""One module for each kind of measurement, with `WORKLOADS`, `measure(run, workload)` and `details(results)`."""

from . import closure, convert, epochs, latency, scaling, small, startup

SECTIONS = {
    "epochs": epochs,
    "closure": closure,
    "convert": convert,
    "startup": startup,
    "scaling": scaling,
    "small": small,
    "latency": latency,
}
