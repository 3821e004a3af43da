"""A user's project in a folder of its own, with the commands that its tools are run by."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from .cluster import Cluster
from .database import Database


class Project:
    def __init__(self, folder: Path, cluster: Cluster, database: Database) -> None:
        self.folder = folder
        place = conninfo_to_dict(database.dsn)
        self.environment = {
            **os.environ,
            "PATH": f"{cluster.bindir}:{os.environ['PATH']}",
            "HOME": str(folder),
            "PYTHONPATH": str(folder),
            "PGHOST": str(place["host"]),
            "PGUSER": str(place["user"]),
            "PGDATABASE": database.name,
        }

    def write(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def read(self, pattern: str) -> str:
        (path,) = self.folder.glob(pattern)
        return path.read_text()

    def run(self, command: str, *, fails: bool = False) -> str:
        done = subprocess.run(
            command.split(),
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (done.returncode != 0) != fails:
            raise AssertionError(f"{command} ended with {done.returncode}:\n{done.stdout}")
        return done.stdout
