"""Clusters that start from a copy of an earlier initdb's work, which is several times as quick as running it again."""

import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from .cluster import Cluster, Installation

_unused: dict[Installation, list[Path]] = defaultdict(list)


def _copy(source: Path, target: Path) -> None:
    subprocess.run(["cp", "--archive", source, target], check=True)


class CopiedCluster(Cluster):
    """Has its original to itself while it runs, so that no two running clusters have one system identifier."""

    _original: Path | None = None
    # Of the installation that made it, which a test of updates replaces.
    _stock: list[Path]

    def make_data(self, *_: str) -> None:
        self._stock = _unused[self.installation]
        if self._stock:
            self._original = self._stock.pop()
            _copy(self._original, self.data)
        else:
            super().make_data()
            original = Path(tempfile.mkdtemp(prefix="pristine.")) / "data"
            _copy(self.data, original)
            self._original = original

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self._original:
            self._stock.append(self._original)
