"""Time shardstore beside in-RAM loaders and other libraries, on Linux.

Each run merges what it measured into OUT/results.json, and makes OUT/report.md and OUT/chart.svg from that file.
"""

import argparse
import compileall
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from shardstore.base import engines

from . import chart, system
from .peers import newer_python, peers_python, versions
from .process import ROOT, Failed
from .report import report
from .roster import ROSTER
from .run import Run
from .sections import SECTIONS, scaling

_WORKLOADS = list(dict.fromkeys(workload for section in SECTIONS.values() for workload in section.WORKLOADS))
_OUR_PACKAGES = "shardstore torch numpy numcodecs torch-geometric"
_PEER_PACKAGES = "litdata mosaicml-streaming webdataset pylance zarr zarrs tensorstore atompack-db torch numpy"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tools.bench", description=__doc__)
    add, names, home = parser.add_argument, [*SECTIONS, *_WORKLOADS], ROOT / "build" / "bench"
    add("--scale", type=float, default=1.0, help="of the workloads (default: 1)")
    add("--rounds", type=int, default=5, help="the turns that each contender takes (default: 5)")
    add(
        "--only", nargs="+", choices=names, default=[], metavar="NAME", help=f"sections or workloads: {' '.join(names)}"
    )
    add("--peers", type=Path, default=ROOT / ".venv-peers", metavar="DIR", help="their environment; made on first use")
    add("--no-peers", action="store_true", help="run shardstore and the baselines only")
    add("--quick", action="store_true", help="leave out cold epochs, the slow peers and the variants of lesser targets")
    add("--data", type=Path, default=home / "data", metavar="DIR", help="keeps legacy files and the peers' data")
    add("--out", type=Path, default=home, metavar="DIR", help="for the results (default: build/bench)")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--prepare", action="store_true", help="only write what --data keeps")
    mode("--report", action="store_true", help="only make the report and the chart again")
    return parser


def _chosen(only: list[str]) -> list[tuple[str, str]]:
    sections, workloads = ([name for name in names if name in only] or names for names in (SECTIONS, _WORKLOADS))
    return [(name, workload) for name in sections for workload in SECTIONS[name].WORKLOADS if workload in workloads]


def _prepare(run: Run, section: str, workload: str) -> None:
    for factor in scaling.FACTORS if section == "scaling" else [1] * (workload in ROSTER):
        run.legacy(workload, factor)
    for entry in run.present(ROSTER[workload]) if section == "epochs" else []:
        if entry.kind == "peer":
            try:
                run.folder(entry, workload)
            except Failed as error:
                print(f"  {entry.name} failed: {error}", file=sys.stderr)


def _measure(options: argparse.Namespace, results: dict[str, Any], file: Path) -> None:
    data, logs = options.data.absolute(), options.out.absolute() / "logs"
    for folder in (data, logs):
        folder.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(ROOT / "shardstore", quiet=1)  # as pip does for an installed package, and for the peers
    peers = None if options.no_peers else peers_python(options.peers.absolute())
    results["setup"] |= {
        "Machine": system.hardware(),
        "Engine": engines.name(),
        "shardstore and baselines": versions(sys.executable, _OUR_PACKAGES),
    }
    if peers:
        results["setup"]["Peers"] = versions(peers, _PEER_PACKAGES)
        with contextlib.suppress(Failed):  # its rows will say so
            results["setup"]["annbatch"] = versions(newer_python(peers), "annbatch zarr zarrs numpy")
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=data) as scratch:
        run = Run(options.scale, options.rounds, peers, data, Path(scratch), logs, options.quick)
        for section, workload in _chosen(options.only):
            print(f"{time.strftime('%X')} {section}: {workload}", file=sys.stderr)
            if options.prepare:
                _prepare(run, section, workload)
            else:
                results["sections"].setdefault(section, {})[workload] = SECTIONS[section].measure(run, workload)
                file.write_text(json.dumps(results, indent=1))


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.scale <= 0 or options.rounds < 1:
        parser.error("--scale and --rounds must be above 0")
    if not _chosen(options.only):
        parser.error("--only: none of those sections has any of those workloads")
    file, results = options.out / "results.json", {"scale": options.scale, "setup": {}, "sections": {}}
    if file.exists() and not options.prepare:
        results = json.loads(file.read_text())
    if options.report and not file.exists():
        parser.error(f"{file} does not exist: run without --report first")
    if not options.report:
        if results["scale"] != options.scale:
            parser.error(f"{file} is of scale {results['scale']:g}: choose another --out")
        _measure(options, results, file)
    if not options.prepare:
        print(text := report(results))
        (options.out / "report.md").write_text(text)
        if "epochs" in results["sections"]:
            chart.draw(results["sections"]["epochs"], options.out / "chart.svg")


if __name__ == "__main__":
    main()
