"""The client as `npm pack` makes it: its types, and its React hook."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import ROOT
from support.live import NEWEST, TICKETS, LiveQuery
from support.web import access_token

TYPED = """
import { follow } from "trickle-live";
import { useLiveQuery } from "trickle-live/react";
const title: string = follow<{ title: string }>("https://db.example/live/q", { token: "" }).rows[0].title;
// @ts-expect-error
const id: string = useLiveQuery<{ id: number }>(null, { token: async () => title }).rows[0].id;
"""
PAGE = """
import { createElement, StrictMode } from "react";
import renderer from "react-test-renderer";
import { useLiveQuery } from "trickle-live/react";
import WebSocket from "ws";

globalThis.WebSocket = WebSocket;
const [url, token] = process.argv.slice(2);
const seen = [];
function Tickets({ tenant }) {
  const { rows, state } = useLiveQuery(url, { token: () => token, parameters: [tenant] });
  seen.push([tenant, state, rows.map((row) => row.id)]);
  if (rows.length > 0) setTimeout(() => (tenant === 1 ? page.update(show(2)) : page.unmount()));
  return null;
}
const show = (tenant) => createElement(StrictMode, null, createElement(Tickets, { tenant }));
const page = renderer.create(show(1));
// It ends by itself only if unmounting closes the connection.
process.on("exit", () => console.log(JSON.stringify(seen)));
"""
SIGNING_IN = """
import { createElement } from "react";
import renderer from "react-test-renderer";
import { useLiveQuery } from "trickle-live/react";
import WebSocket from "ws";

globalThis.WebSocket = WebSocket;
const [url, ...tokens] = process.argv.slice(2);
const seen = [];
function Me({ user }) {
  const { rows } = useLiveQuery(user === null ? null : url, { token: () => tokens[user] });
  seen.push(...rows.map((row) => [user, row.login]));
  return null;
}
const page = renderer.create(null);
for (const user of [0, null, 1]) {
  page.update(createElement(Me, { user }));
  do await new Promise((resolve) => setTimeout(resolve, 100));
  while (user !== null && seen.at(-1)?.[0] !== user);
}
page.unmount();
console.log(JSON.stringify(seen));
"""


@pytest.fixture
def shared_cluster(http_cluster):
    return http_cluster


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """A function that runs a command in a project which has installed the package."""
    folder = tmp_path_factory.mktemp("app")

    def run(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (folder / "package.json").write_text('{"type": "module"}')
    (folder / "typed.ts").write_text(TYPED)
    (folder / "page.js").write_text(PAGE)
    (folder / "signing_in.js").write_text(SIGNING_IN)
    run("npm", "install", "--offline", "--no-audit", run("npm", "pack", ROOT / "client").split()[-1])
    shutil.copytree(Path(os.environ["TRICKLE_REACT"]), folder / "node_modules", dirs_exist_ok=True, symlinks=True)
    return run


def test_its_types_hold(app):
    check = "node_modules/.bin/tsc --strict --noEmit --target es2020 --module nodenext".split()
    app(*check, "typed.ts")
    app(*check, "--allowJs", "--checkJs", "node_modules/trickle-live/react.js")


def test_its_hook_follows_its_parameters_and_never_shows_the_rows_of_others(app, web, session):
    session.execute(TICKETS)
    LiveQuery(session, NEWEST)
    seen = json.loads(app("node", "page.js", f"{web.url}/live/q", access_token(session, "postgres")))
    rows = {1: [16, 13, 10, 7], 2: [17, 14, 11, 8]}
    assert all(ids in ([], rows[tenant]) for tenant, _, ids in seen)
    assert seen[0] == [1, "connecting", []] and [1, "open", rows[1]] in seen and seen[-1] == [2, "open", rows[2]]


def test_its_hook_forgets_its_rows_while_it_follows_nothing(app, web, session):
    LiveQuery(session, "SELECT current_setting('app.login') AS login", [], scope_settings=["app.login"])
    tokens = [access_token(session, "postgres", settings={"app.login": login}) for login in ("ada", "bea")]
    seen = json.loads(app("node", "signing_in.js", f"{web.url}/live/q", *tokens))
    assert set(map(tuple, seen)) == {(0, "ada"), (1, "bea")}
