"""Builds the modules in examples/ for a test's server."""

import os
import shutil
import subprocess
from pathlib import Path

from .cluster import Cluster
from .files import ROOT


def build(cluster: Cluster, folder: Path, example: str, name: str, *change: str) -> None:
    """Installs the example's module under this name, with each pair of texts replaced in its source."""
    shutil.copytree(ROOT / "examples" / example, folder, dirs_exist_ok=True)
    (source,) = folder.glob("*.c")
    for old, new in zip(change[::2], change[1::2]):
        assert old in source.read_text()
        source.write_text(source.read_text().replace(old, new))
    settings = [f"PG_CONFIG={cluster.program('pg_config')}", f"TRICKLE_INCLUDE={ROOT / 'include'}", "with_llvm=no"]
    subprocess.run(["make", "-s", "-C", str(folder), *settings], check=True, env=cluster.build_environment())
    shutil.copy(source.with_suffix(".so"), cluster.pkglibdir / f"{name}.so")
    for file in [*folder.glob("*.control"), *folder.glob("*.sql")]:
        shutil.copy(file, cluster.installation.sharedir / "extension")


def compile_module(cluster: Cluster, name: str) -> Path:
    """Makes a library of that C file in test/abi."""

    def configured(option: str) -> str:
        return subprocess.check_output([cluster.program("pg_config"), option], text=True).strip()

    path = cluster.folder / f"{name}.so"
    includes = ["-isystem", configured("--includedir-server"), "-I", str(ROOT / "include")]
    command = [*configured("--cc").split(), "-shared", "-fPIC", "-Wall", "-Werror", *includes]
    subprocess.run([*command, "-o", path, ROOT / f"test/abi/{name}.c"], check=True, env=cluster.build_environment())
    path.chmod(0o755)
    return path


def write_key(cluster: Cluster, name: str) -> Path:
    (cluster.folder / name).write_bytes(os.urandom(32))
    return cluster.folder / name


def build_aes(cluster: Cluster, folder: Path, name: str = "trickle_aes") -> dict[str, object]:
    """Returns the settings that put the example of a codec to use."""
    build(cluster, folder, "codec", name)
    return {"trickle.batch_codecs": name, "trickle_aes.key_file": write_key(cluster, "key")}
