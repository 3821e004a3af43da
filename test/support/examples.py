"""Builds the modules in examples/ for a test's server."""

import os
import shutil
import subprocess
from pathlib import Path

from .cluster import Cluster
from .files import ROOT


def build(cluster: Cluster, folder: Path, example: str, name: str, *change: str) -> None:
    """Installs the example's module under this name, with one text in its source replaced by another."""
    shutil.copytree(ROOT / "examples" / example, folder, dirs_exist_ok=True)
    (source,) = folder.glob("*.c")
    if change:
        assert change[0] in source.read_text()
        source.write_text(source.read_text().replace(change[0], change[1]))
    settings = [f"PG_CONFIG={cluster.program('pg_config')}", f"TRICKLE_INCLUDE={ROOT / 'include'}", "with_llvm=no"]
    subprocess.run(["make", "-s", "-C", str(folder), *settings], check=True, env=cluster.build_environment())
    shutil.copy(source.with_suffix(".so"), cluster.pkglibdir / f"{name}.so")
    for file in [*folder.glob("*.control"), *folder.glob("*.sql")]:
        shutil.copy(file, cluster.installation.sharedir / "extension")


def write_key(cluster: Cluster, name: str) -> Path:
    (cluster.folder / name).write_bytes(os.urandom(32))
    return cluster.folder / name


def build_aes(cluster: Cluster, folder: Path, name: str = "trickle_aes") -> dict[str, object]:
    """Returns the settings that put the example of a codec to use."""
    build(cluster, folder, "codec", name)
    return {"trickle.batch_codecs": name, "trickle_aes.key_file": write_key(cluster, "key")}
