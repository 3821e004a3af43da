"""Runs the files of test/cases; their README describes the format."""

import re
from dataclasses import dataclass

import psycopg
import pytest

from support import files

CASES = files("test/cases/*/*.sql")
MODES = ["IMMEDIATE", "AUTO", "DIFFERENTIAL"]


@dataclass
class Case:
    incremental: bool
    is_by_name: bool
    setup: str
    query: str
    steps: list[tuple[str, bool]]  # the statements, and whether they may fail

    @classmethod
    def read(cls, file):
        head, *parts = re.split(r"^-- (setup|query|step|step may fail)\n", file.read_text("utf-8"), flags=re.M)
        (expectation,) = re.findall(r"^-- expect: (incremental|correct)$", head, flags=re.M)
        (_, setup), (_, query), *steps = zip(parts[::2], parts[1::2])
        steps = [(sql, kind != "step") for kind, sql in steps]
        return cls(expectation == "incremental", "-- reference: by name\n" in head, setup, query, steps)


def run_step(session, statements, may_fail):
    try:
        session.execute(statements)
    except psycopg.Error as error:
        # No SQLSTATE means a lost connection, and class XX a bug: neither is a refusal.
        if not may_fail or error.sqlstate is None or error.sqlstate.startswith("XX"):
            raise
        session.rollback()


def columns_of(session, relation):
    return [(column.name, column.type_code) for column in session.execute(f"TABLE {relation} LIMIT 0").description]


def assert_equals_query(session, table, moment):
    assert columns_of(session, table) == columns_of(session, "checked.expected"), f"{table} {moment}"
    assert session.contents(f"TABLE {table}") == session.contents("TABLE checked.expected"), f"{table} {moment}"


@pytest.mark.parametrize("file", CASES)
@pytest.mark.every_turn
def test_case(session, file):
    case = Case.read(file)
    session.execute(case.setup)
    session.execute("CREATE SCHEMA checked")

    # A view, because the query's text would not follow a rename.
    session.execute(f"CREATE VIEW checked.expected AS {case.query}")
    for mode in MODES:
        session.create_stream_table(f"checked.{mode}", case.query, mode=mode)
        assert_equals_query(session, f"checked.{mode}", "at creation")

    for number, (statements, may_fail) in enumerate(case.steps, start=1):
        moment = f"after step {number}:\n{statements}"
        run_step(session, statements, may_fail)
        if case.is_by_name:
            session.execute(f"DROP VIEW IF EXISTS checked.expected; CREATE VIEW checked.expected AS {case.query}")
        for mode in MODES:
            action = None if mode == "IMMEDIATE" else session.refresh(f"checked.{mode}")
            assert_equals_query(session, f"checked.{mode}", moment)
            if mode == "DIFFERENTIAL" and case.incremental:
                assert action in ("DIFFERENTIAL", "NO_DATA"), moment
