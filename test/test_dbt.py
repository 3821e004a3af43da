"""The dbt package: the SQL that its macros send, and where dbt is on the PATH, a whole project."""

import re
import shutil
from types import SimpleNamespace

import jinja2
import pytest

from support import ROOT
from support.checks import ITEMS, TOTALS
from support.projects import Project

NAME = '"public"."it\'s"'
ODD = f'SELECT $$\'\\ 100% $q$ $$ AS "a b", * FROM ({TOTALS}) t -- to the end'


@pytest.fixture
def send(session):
    """Runs the SQL of a macro, and returns its rows if it has any."""
    package = SimpleNamespace()
    macros = jinja2.Template((ROOT / "dbt/macros/statements.sql").read_text()).make_module({"trickle": package})
    vars(package).update(vars(macros))
    session.execute(ITEMS)

    def run(macro, *arguments):
        cursor = session.execute(getattr(package, f"trickle_{macro}_sql")(*arguments))
        return cursor.description and cursor.fetchall()

    return run


def test_a_model_is_declared_compared_and_refreshed(session, send):
    assert [send("kind", name) for name in (NAME, "item", "pg_tables")] == [[], [("table",)], [("view",)]]
    send("declare", NAME, ODD, {"schedule": "manual", "key": "kind"})
    assert send("kind", NAME) == [("stream table",)]
    assert send("differences", NAME, ODD, {"schedule": "manual", "key": ["kind"]}) == []
    assert send("differences", NAME, TOTALS, {"key": ["kind"]}) == [("query",), ("schedule",)]
    session.execute("DELETE FROM item WHERE id = 1")
    assert send("refresh", NAME) == [("DIFFERENTIAL",)]
    assert session.contents(f"TABLE {NAME}") == session.contents(f"{ODD}\n")


def test_only_the_models_indexes_are_listed(session, send):
    send("declare", NAME, ODD, {})
    session.execute(f"CREATE INDEX ON {NAME} (items)")
    definitions = ['UNIQUE USING btree ("a b", kind)', "USING hash (total)"]
    for definition in definitions:
        send("create_index", NAME, definition)
    assert sorted(definition for _, definition in send("indexes", NAME)) == definitions


def test_a_full_refresh_drops_the_table_only_if_it_must(session, send):
    send("declare", NAME, ODD, {})
    session.execute(f"CREATE VIEW above AS SELECT total FROM {NAME}")
    assert send("readers", "item") == [("public", "it's")] and not send("readers", NAME)
    assert send("take_turn", "item") and not send("take_turn", NAME)
    assert sorted(send("dependants", "item")) == [("public", "above"), ("public", "it's")]
    for query, keeps_view in [(ODD, True), (TOTALS, True), ("SELECT id FROM item", False)]:
        send("rebuild", NAME, query, {})
        assert session.contents(f"TABLE {NAME}") == session.contents(f"{query}\n")
        assert session.value("SELECT last_action FROM trickle.stream_tables") == "REINITIALIZE"
        assert bool(send("kind", "above")) == keeps_view


def test_only_the_views_under_a_stream_table_are_moved_to_a_rebuilt_model(session, send):
    session.execute(
        """CREATE VIEW low WITH (security_barrier) AS SELECT id, amount FROM item; CREATE VIEW high AS TABLE low;
        CREATE VIEW unread AS TABLE item; CREATE VIEW unsuited AS SELECT note FROM item"""
    )
    send("declare", NAME, "SELECT sum(amount) FROM high", {})
    send("declare", "lost", "TABLE unsuited", {})
    session.execute("ALTER TABLE item RENAME TO item__dbt_backup; CREATE TABLE item AS SELECT 1 AS id, 7 AS amount")
    send("move_views", "item__dbt_backup", "item")
    assert sorted(name for _, name in send("dependants", "item__dbt_backup")) == ["lost", "unread", "unsuited"]
    session.execute("DROP TABLE item__dbt_backup CASCADE")
    send("refresh", NAME)
    assert session.value(f"TABLE {NAME}") == 7
    assert session.value("SELECT reloptions FROM pg_class WHERE relname = 'low'") == ["security_barrier=true"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("dbt"), reason="dbt is not on the PATH")
def test_a_project_runs_again_and_again(tmp_path, cluster, database, session):
    page = (ROOT / "docs/dbt.md").read_text()
    (packages,), (model,) = (re.findall(rf"^```{kind}\n(.*?)^```", page, re.S | re.M) for kind in ("yaml", "jinja"))
    project = Project(tmp_path, cluster, database)
    shutil.copytree(ROOT / "dbt", tmp_path / "vendor/trickle")
    project.environment.update(DO_NOT_TRACK="1", DBT_SEND_ANONYMOUS_USAGE_STATS="false", PYTHONPATH="")
    session.execute(
        """CREATE ROLE reporting;
        CREATE TABLE raw AS SELECT 'c' || n % 3 AS customer, n AS amount FROM generate_series(1, 9) n"""
    )

    def of(kind, query):
        return f"{{{{ config(materialized='{kind}') }}}} " + re.sub(r"@(\w+)", r"{{ ref('\1') }}", query)

    project.write(
        {
            "packages.yml": packages,
            "dbt_project.yml": "{name: shop, profile: shop}",
            "profiles.yml": f"""shop: {{target: test, outputs: {{test: {{type: postgres, host: {cluster.folder},
                port: 5432, user: postgres, password: '', dbname: {database.name}, schema: public}}}}}}""",
            "models/orders.sql": of("table", "SELECT * FROM raw"),
            "models/totals.sql": model,
            "models/large.sql": of("view", "SELECT customer, total FROM @totals WHERE total > 12"),
            "models/report.sql": of("table", "SELECT sum(total) FROM @large"),
            "models/staged.sql": of("view", "SELECT * FROM raw"),
            "models/filtered.sql": of("view", "SELECT * FROM @staged WHERE amount > 0"),
            "models/counted.sql": of("table", "SELECT count(*) FROM @filtered"),
            "models/through.sql": of("view", "SELECT * FROM @orders"),
            "models/largest.sql": of("stream_table", "SELECT max(amount) FROM @through"),
            **{f"models/part{n}.sql": of("table", "SELECT DISTINCT customer FROM raw") for n in range(4)},
            "models/parts.sql": of("view", " UNION ".join(f"TABLE @part{n}" for n in range(4))),
            "models/on_parts.sql": of("stream_table", "SELECT count(*) FROM @parts"),
            "models/on_largest.sql": of("view", "SELECT * FROM @largest"),
        }
    )

    def run(options=""):
        session.execute("INSERT INTO raw VALUES ('c1', 10)")
        said = project.run(f"dbt run --threads 4 {options}")
        sums = "SELECT sum(amount) AS total FROM raw GROUP BY customer"
        assert session.value("TABLE report") == session.value(f"SELECT sum(total) FROM ({sums}) s WHERE total > 12")
        assert session.value("TABLE counted") == session.value("SELECT count(*) FROM raw")
        assert session.value("TABLE on_largest") == 10
        assert session.value("SELECT has_table_privilege('reporting', 'totals', 'SELECT')")
        return said

    def identities():
        names = "^(totals|counted$|largest$)"
        return session.rows("SELECT oid, relname FROM pg_class WHERE relname ~ %s ORDER BY 2", (names,))

    project.run("dbt deps")
    run()
    project.write({"models/counted.sql": of("stream_table", "SELECT count(*) FROM @filtered")})
    run()
    before = identities()
    assert len(before) == 5
    run()
    assert identities() == before
    fills = "SELECT count(*) FROM trickle.refresh_history WHERE action = 'REINITIALIZE' AND stream_table = %s::regclass"
    assert session.value(fills, ("counted",)) == 1
    project.run("dbt run --select totals")
    assert session.value("SELECT last_action FROM trickle.stream_tables WHERE stream_table = 'totals'::regclass") == (
        "NO_DATA"
    )

    changed = model.replace("customer, sum", "customer, count(*), sum").replace("['total']", "['count']")
    for choice in ("fail", "continue"):
        project.write(
            {"models/totals.sql": changed.replace("schedule=", f"on_configuration_change='{choice}', schedule=")}
        )
        assert "query, indexes" in project.run("dbt run --select totals", fails=choice == "fail")
        assert identities() == before
    project.write({"models/totals.sql": changed})
    for options in ("", "--full-refresh"):
        run(options)
        assert [name for _, name in identities()] == ["counted", "largest", "totals", "totals_count_idx", "totals_pkey"]
        assert identities()[:3] == before[:3]

    project.write(
        {
            "models/orders.sql": of("table", "SELECT customer AS buyer, amount FROM raw"),
            "models/totals.sql": changed.replace("SELECT customer", "SELECT buyer AS customer").replace(
                "BY customer", "BY 1"
            ),
        }
    )
    assert "cannot follow the name" in project.run("dbt run", fails=True)
    run("--full-refresh")
    assert identities()[0] == before[0]
    session.execute("DROP OWNED BY reporting; DROP ROLE reporting")
