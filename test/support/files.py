"""Finds the project's files."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def files(pattern: str) -> list[Path]:
    return sorted(ROOT.glob(pattern))
