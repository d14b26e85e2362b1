"""The peers' own Python environment, which they need because their requirements conflict with ours."""

import json
import os
import subprocess
import sys
from pathlib import Path

# --no-deps keeps torchvision out, and with it a second torch. pip's list of missing requirements is harmless.
_INSTALLS = (
    "torch==2.13.0",
    "--no-deps litdata==0.2.76 mosaicml-streaming==0.13.0",
    "torch==2.13.0 webdataset==1.0.2 pylance==15.0.0 torch_geometric numpy<2.2 xxhash<4 zstd lightning-utilities "
    "boto3 tifffile obstore Brotli python-snappy catalogue pillow zarr tensorstore",
)
_OFFLINE = {"LITDATA_DISABLE_VERSION_CHECK": "1", "AWS_EC2_METADATA_DISABLED": "true"}
_CACHES = ("LITDATA_CACHE_DIR", "DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER")
_VERSIONS = """
import importlib.metadata, json, platform, sys
found = {package.name.lower().replace("_", "-"): package.version for package in importlib.metadata.distributions()}
print(json.dumps({"Python": platform.python_version()} | {name: found[name] for name in sys.argv[1:] if name in found}))
"""


def peers_python(folder: Path) -> Path:
    """Return the environment's interpreter, and create the environment if it is absent or unfinished."""
    python, unfinished = folder / "bin" / "python", folder / "unfinished"
    if unfinished.exists() or not python.exists():
        print(f"installing the peers in {folder}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        unfinished.touch()
        (folder / ".gitignore").write_text("*\n")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for install in _INSTALLS:
            subprocess.run([python, "-m", "pip", "install", "-q", *install.split()], check=True, stdout=sys.stderr)
        unfinished.unlink()
    return python


def variables(scratch: Path) -> dict[str, str]:
    """Return every contender's environment variables: no network, one torch thread, caches under `scratch`."""
    caches = {name: str(scratch / name.lower()) for name in _CACHES}
    return {**os.environ, **_OFFLINE, **caches, "OMP_NUM_THREADS": "1"}


def versions(python: Path | str, packages: str) -> str:
    """Return the versions of Python and of some packages, as a line of text."""
    found = json.loads(subprocess.check_output([python, "-c", _VERSIONS, *packages.split()]))
    return ", ".join(f"{name} {version}" for name, version in found.items())
