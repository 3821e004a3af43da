"""Runs each pg_regress file, isolation spec and pgTAP file with its own tool, in a database of its own."""

import shutil
import subprocess
from pathlib import Path

import pytest

from support import ROOT, files

pytestmark = pytest.mark.every_turn


def run_regress(tool, cluster, inputs, name, outputs):
    """Runs pg_regress or its sibling, which compare what a script prints with expected/NAME.out."""
    pgxs = subprocess.check_output([cluster.program("pg_config"), "--pgxs"], text=True).strip()
    shutil.rmtree(outputs, ignore_errors=True)
    outputs.mkdir(parents=True)
    command = [
        Path(pgxs).parents[1] / "test" / tool,
        f"--bindir={cluster.bindir}",
        f"--host={cluster.folder}",
        "--user=postgres",
        "--dbname=contrib_regression",
        "--load-extension=trickle",
        f"--inputdir={inputs}",
        f"--outputdir={outputs}",
        name,
    ]
    try:
        finished = subprocess.run(command, cwd=outputs)
    finally:
        cluster.drop_database(cluster.database("contrib_regression"))
    if finished.returncode != 0:
        diffs = outputs / "regression.diffs"
        difference = diffs.read_text(errors="replace") if diffs.exists() else ""
        pytest.fail(f"{difference}\nThe actual output is {outputs}/results/{name}.out", pytrace=False)


@pytest.mark.parametrize("file", files("sql/*.sql"))
def test_regress(cluster, results, file):
    run_regress("regress/pg_regress", cluster, ROOT, file.stem, results / "regress" / file.stem)


@pytest.mark.parametrize("file", files("test/isolation/specs/*.spec"))
def test_isolation(cluster, results, file):
    outputs = results / "isolation" / file.stem
    run_regress("isolation/pg_isolation_regress", cluster, ROOT / "test/isolation", file.stem, outputs)


@pytest.mark.parametrize("file", files("test/pgtap/*.sql"))
def test_pgtap(cluster, database, session, file):
    session.execute("CREATE EXTENSION pgtap")
    connection = ["--host", cluster.folder, "--username", "postgres", "--dbname", database.name]
    command = ["pg_prove", "--norc", "--psql-bin", cluster.program("psql"), *connection, file]
    finished = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if finished.returncode != 0:
        pytest.fail(finished.stdout, pytrace=False)
