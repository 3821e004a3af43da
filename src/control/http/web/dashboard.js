// Signs in, asks for the overview every two seconds, and shows it.
import { Details } from "./details.js";
import { button, byId, counted, html, show } from "./dom.js";
import { Graph, lineage } from "./graph.js";
import { Refusal, ask, describe, hasToken, keepToken } from "./server.js";

/** @typedef {import("./server.js").Overview} Overview */
/** @typedef {import("./server.js").Finding} Finding */
/** @typedef {import("./charts.js").Point} Point */

const PERIOD_MILLISECONDS = 2000;
const SAMPLES_KEPT = 150;

/** @type {?Overview} */
let overview = null;
/** @type {?string} */
let chosen = null;
/** @type {import("./server.js").TableReport | string | null} */
let report = null;
/** By the id of an object; the greatest of all under "". @type {Map<string, Point[]>} */
let lags = new Map();
/** @type {Point[]} */
let refreshTimes = [];
let timer = 0;
let latestRequest = 0;

const graph = new Graph(byId("graph"), choose);
const details = new Details(byId("details"), choose, load);

/** @param {?string} id */
function choose(id) {
  [chosen, report] = [id, null];
  render();
  load();
}

/** @type {(severity: string, text: string) => void} */
function setVerdict(severity, text) {
  const verdict = byId("verdict");
  verdict.className = text ? `pill ${severity}` : "";
  if (verdict.textContent !== text) verdict.textContent = text;
  document.title = severity === "OK" ? "trickle" : `${text} · trickle`;
}

/** @param {Finding} finding */
function findingRow({ severity, component, id, object, problem, next_step: nextStep }) {
  const name = object.replace(/^public\./, "");
  const open = () => {
    byId("filter").value = "";
    choose(id);
    graph.focus(String(id));
  };
  return html(
    "div",
    { class: "finding" },
    html("span", { class: `pill ${severity}` }, severity === "OK" ? "RUNNING" : severity),
    html(
      "div",
      {},
      id ? button(name, "link", open, `${id} ${component}`) : html("b", {}, name),
      html("p", { class: "quiet" }, component.replace("_", " ")),
    ),
    html("div", {}, html("p", {}, problem), html("p", { class: "quiet" }, nextStep || "")),
  );
}

function render() {
  if (!overview) return;
  const { nodes, edges, findings } = overview;
  const count = (/** @type {string} */ severity) => findings.filter((finding) => finding.severity === severity).length;
  const [errors, warnings] = [count("ERROR"), count("WARNING")];
  const words = [...(errors ? [counted(errors, "error")] : []), ...(warnings ? [counted(warnings, "warning")] : [])];
  setVerdict(errors ? "ERROR" : warnings ? "WARNING" : "OK", words.join(", ") || "Healthy");
  byId("whereabouts").textContent = `${overview.database}, as ${overview.role}`;
  show(
    byId("findings"),
    ...(findings.length ? findings.map(findingRow) : [html("p", { class: "quiet" }, "Nothing needs you.")]),
  );

  const wanted = byId("filter").value.toLowerCase();
  const matches = nodes.filter(
    (item) => item.name.toLowerCase().includes(wanted) && !(byId("only-problems").checked && item.severity === "OK"),
  );
  const related = lineage(matches, edges);
  graph.show(
    nodes.filter((item) => related.has(item.id)),
    edges,
    chosen,
  );
  const kinds = (/** @type {string[]} */ ...names) => nodes.filter((item) => names.includes(item.kind)).length;
  const consumers = nodes.length - kinds("source", "stream_table", "stream");
  byId("census").textContent = [
    counted(kinds("source"), "source"),
    counted(kinds("stream_table"), "stream table"),
    counted(consumers, "consumer"),
  ].join(" · ");

  const item = nodes.find((each) => each.id === chosen);
  if (item) details.showItem(overview, item, lags.get(item.id) || [], report);
  else details.showDatabase(overview, lags.get("") || [], refreshTimes);
}

/**
 * The server keeps no past lags, so the charts show what this page has seen.
 * @param {Overview} next
 */
function remember(next) {
  /** @type {(points: Point[] | undefined, value: number, label?: string) => Point[]} */
  const extended = (points, value, label) => [
    ...(points || []).slice(1 - SAMPLES_KEPT),
    { at: next.now, value, label },
  ];
  const greatest = Math.max(0, ...next.nodes.map((item) => item.lag || 0));
  lags = new Map(
    [{ id: "", lag: greatest }, ...next.nodes].map(({ id, lag }) => [id, extended(lags.get(id), lag || 0)]),
  );
  const before = new Map((overview ? overview.nodes : []).map((item) => [item.id, item.refreshes]));
  const refreshed = next.nodes.filter((item) => item.refreshes && item.refreshes !== before.get(item.id));
  const [slowest] = refreshed.sort((a, b) => b.last_refresh_seconds - a.last_refresh_seconds);
  if (slowest) refreshTimes = extended(refreshTimes, slowest.last_refresh_seconds, slowest.name);
  // Findings come worst first.
  const severities = new Map([...next.findings].reverse().map((finding) => [finding.id, finding.severity]));
  for (const item of next.nodes) item.severity = severities.get(item.id) || "OK";
  overview = next;
}

/** @param {string} reason */
function signOut(reason) {
  keepToken(null);
  [overview, chosen, lags, refreshTimes] = [null, null, new Map(), []];
  latestRequest++;
  setVerdict("OK", "");
  byId("whereabouts").textContent = "";
  byId("sign-in-error").textContent = reason;
  byId("screen").hidden = byId("sign-out").hidden = true;
  byId("sign-in").hidden = false;
  byId("token").focus();
}

async function load() {
  clearTimeout(timer);
  if (!hasToken()) return;
  const request = ++latestRequest;
  const table = overview && overview.nodes.find((item) => item.id === chosen && item.oid);
  try {
    const [next, nextReport] = await Promise.all([
      ask("api/overview"),
      table ? ask(`api/table?name=${table.oid}`).catch(describe) : null,
    ]);
    if (request !== latestRequest) return;
    remember(next);
    report = nextReport;
    byId("screen").hidden = byId("sign-out").hidden = false;
    byId("screen").className = "";
    byId("sign-in").hidden = true;
    render();
  } catch (error) {
    if (request !== latestRequest) return;
    if (error instanceof Refusal && [401, 403].includes(error.status)) return signOut(error.message);
    // Old figures must not pass for present ones.
    byId("screen").className = "stale";
    setVerdict("ERROR", describe(error));
  }
  timer = window.setTimeout(load, PERIOD_MILLISECONDS);
}

/** A token can come in the URL's fragment, which no server sees. It does not stay there. */
function start() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    keepToken(token);
    history.replaceState(null, "", location.pathname);
  }
  if (hasToken()) load();
  else signOut("");
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(byId("token").value.trim());
  byId("token").value = "";
  load();
});
byId("sign-out").addEventListener("click", () => signOut(""));
byId("filter").addEventListener("input", render);
byId("only-problems").addEventListener("change", render);
document.addEventListener("keydown", (event) => {
  if (document.querySelector("dialog[open]") || event.target instanceof HTMLInputElement) return;
  if (event.key === "Escape") choose(null);
  if (event.key === "/") {
    event.preventDefault();
    byId("filter").focus();
  }
});
window.addEventListener("hashchange", start);
start();
