"""The peers' own Python environment, which they need because their requirements conflict with ours."""

import json
import os
import subprocess
import sys
from pathlib import Path

from .process import Failed

# --no-deps keeps torchvision out, and with it a second torch. pip's list of missing requirements is harmless.
_INSTALLS = (
    "torch==2.13.0",
    "--no-deps litdata==0.2.76 mosaicml-streaming==0.13.0",
    "torch==2.13.0 webdataset==1.0.2 pylance==15.0.0 torch_geometric numpy<2.2 xxhash<4 zstd lightning-utilities "
    "boto3 tifffile obstore Brotli python-snappy catalogue pillow zarr tensorstore zarrs==0.2.3 atompack-db==0.4.1",
)
_NEWER_INSTALLS = ("annbatch[zarrs]==0.3.1",)
_OFFLINE = {"LITDATA_DISABLE_VERSION_CHECK": "1", "AWS_EC2_METADATA_DISABLED": "true"}
_CACHES = ("LITDATA_CACHE_DIR", "DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER")
_VERSIONS = """
import importlib.metadata, json, platform, sys
found = {package.name.lower().replace("_", "-"): package.version for package in importlib.metadata.distributions()}
print(json.dumps({"Python": platform.python_version()} | {name: found[name] for name in sys.argv[1:] if name in found}))
"""


def peers_python(folder: Path, base: str = sys.executable, installs: tuple[str, ...] = _INSTALLS) -> Path:
    """Return the environment's interpreter. Unless it has had just these installs, they are made now."""
    python, record = folder / "bin" / "python", folder / "installed"
    if not record.exists() or record.read_text().splitlines() != list(installs):
        print(f"installing the peers in {folder}", file=sys.stderr)
        subprocess.run([base, "-m", "venv", folder], check=True)
        (folder / ".gitignore").write_text("*\n")
        for install in installs:
            subprocess.run([python, "-m", "pip", "install", "-q", *install.split()], check=True, stdout=sys.stderr)
        record.write_text("\n".join(installs))
    return python


def newer_python(peers: Path) -> Path:
    """Return the interpreter of a second environment inside the peers', for annbatch, which needs Python 3.12."""
    base = sys.executable if sys.version_info >= (3, 12) else "python3.12"
    try:
        return peers_python(peers.parents[1] / "newer", base, _NEWER_INSTALLS)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Failed(f"it needs a working {base} to be installed: {error}") from error


def variables(scratch: Path) -> dict[str, str]:
    """Return every contender's environment variables: no network, one torch thread, caches under `scratch`."""
    caches = {name: str(scratch / name.lower()) for name in _CACHES}
    return {**os.environ, **_OFFLINE, **caches, "OMP_NUM_THREADS": "1"}


def versions(python: Path | str, packages: str) -> str:
    """Return the versions of Python and of some packages, as a line of text."""
    found = json.loads(subprocess.check_output([python, "-c", _VERSIONS, *packages.split()]))
    return ", ".join(f"{name} {version}" for name, version in found.items())
