"""Throwaway PostgreSQL clusters for the tests, the benchmarks and the demo."""

from .cluster import Cluster, interrupt_on_termination
from .database import Database, Session
from .files import ROOT, files

__all__ = ["ROOT", "Cluster", "Database", "Session", "files", "interrupt_on_termination"]
