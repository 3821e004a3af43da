"""The files of test/costs."""

import re
from dataclasses import dataclass
from pathlib import Path

from .database import Session

FILES = sorted((Path(__file__).parents[1] / "costs").rglob("*.sql"))


@dataclass(frozen=True)
class CostCase:
    setup: str
    query: str
    changes: str

    @classmethod
    def read(cls, path: Path, rows: int) -> "CostCase":
        text = re.sub(r"(?<!:):n\b", str(rows), path.read_text())
        return cls(*re.split(r"^-- (?:setup|query|change)\n", text, flags=re.MULTILINE)[1:])

    def change(self, round: int) -> str:
        return re.sub(r"(?<!:):i\b", str(round), self.changes)

    def prepare(self, session: Session) -> None:
        """Creates the sources, with the indexes that are advised."""
        session.execute(f"{self.setup}; ANALYZE")
        for (line,) in session.rows("SELECT trickle.explain(%s)", (self.query,)):
            if line.lstrip().startswith("CREATE INDEX"):
                session.execute(line)
