// Signs in, asks for the overview every two seconds, and shows it.
import { Details } from "./details.js";
import { button, byId, clock, counted, html, show } from "./dom.js";
import { Graph, lineage, shortName } from "./graph.js";
import { Refusal, ask, askAbout, describe, explainSilence, hasToken, keepToken } from "./server.js";

/** @typedef {import("./server.js").Overview} Overview */
/** @typedef {import("./server.js").Finding} Finding */
/** @typedef {import("./charts.js").Point} Point */

const PERIOD_MILLISECONDS = 2000;
/** With no answer after so long, the figures count as old. */
const PATIENCE_MILLISECONDS = 4000;
const SAMPLES_KEPT = 150;

/** @type {?Overview} */
let overview = null;
/** @type {?string} */
let chosen = null;
/** @type {import("./server.js").Report} */
let report = null;
/** By the id of an object; the greatest of all under "". @type {Map<string, Point[]>} */
let lags = new Map();
/** @type {Point[]} */
let refreshTimes = [];
let timer = 0;
let latestRequest = 0;
/** When the server last answered, or else when the page first asked. */
let answeredAt = 0;

const graph = new Graph(byId("graph"), choose);
const details = new Details(byId("details"), goTo, load);

/** The URL has the choice and the search, so a reload keeps them and a link shares them. */
function keepPlace() {
  const place = { object: chosen, find: byId("filter").value, problems: byId("only-problems").checked ? "only" : "" };
  const fragment = new URLSearchParams();
  for (const [name, value] of Object.entries(place)) if (value) fragment.set(name, value);
  history.replaceState(null, "", location.pathname + String(fragment).replace(/^./, "#$&"));
}

/** On a narrow screen the details are below the graph, where nobody would notice them. */
function bringDetailsIntoView() {
  const panel = byId("details");
  panel.scrollTop = 0;
  if (panel.offsetTop <= byId("flow").offsetTop) return;
  panel.scrollIntoView();
  panel.focus({ preventScroll: true });
}

/** @param {?string} id */
function choose(id) {
  const before = chosen;
  const wasInDetails = byId("details").contains(document.activeElement);
  [chosen, report] = [id, null];
  keepPlace();
  render();
  if (id) bringDetailsIntoView();
  else if (before && wasInDetails) graph.focus(before);
  load();
}

/**
 * For a link from outside the graph, whose object a search may have hidden.
 * @param {?string} id
 */
function goTo(id) {
  if (id && !graph.places.has(id)) [byId("filter").value, byId("only-problems").checked] = ["", false];
  choose(id);
  if (id) graph.reveal(id);
}

/** The objects that the search finds, with one of exactly that name first. */
function search() {
  const wanted = byId("filter").value.trim().toLowerCase();
  const isExact = (/** @type {import("./server.js").Item} */ item) =>
    Number([item.name, shortName(item), item.own_name || item.name].some((name) => name.toLowerCase() === wanted));
  return (overview ? overview.nodes : [])
    .filter((item) => item.name.toLowerCase().includes(wanted))
    .filter((item) => !byId("only-problems").checked || item.severity !== "OK")
    .sort((a, b) => isExact(b) - isExact(a));
}

function showSearch() {
  keepPlace();
  render();
  const id = byId("filter").value ? search().map((item) => item.id)[0] : chosen;
  if (id) graph.reveal(id);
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
  return html(
    "div",
    { class: "finding" },
    html("span", { class: `pill ${severity}` }, severity === "OK" ? "RUNNING" : severity),
    html(
      "div",
      {},
      id ? button(name, "link", () => goTo(id), `${id} ${component}`) : html("b", {}, name),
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
  if (byId("outage").hidden) setVerdict(errors ? "ERROR" : warnings ? "WARNING" : "OK", words.join(", ") || "Healthy");
  byId("whereabouts").textContent = `${overview.database}, as ${overview.role}`;
  show(
    byId("findings"),
    ...(findings.length ? findings.map(findingRow) : [html("p", { class: "quiet" }, "Nothing needs you.")]),
  );

  const matches = search();
  const related = lineage(matches, edges);
  graph.show(
    nodes.filter((item) => related.has(item.id)),
    edges,
    chosen,
    byId("filter").value ? matches : [],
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
  for (const item of next.nodes) {
    item.severity = severities.get(item.id) || "OK";
    item.progress = next.progress.find((each) => each.id === item.id && each.step > 0);
  }
  overview = next;
}

/**
 * Old figures must not pass for present ones.
 * @param {string} reason Empty once the server answers again.
 */
function showOutage(reason) {
  byId("outage").hidden = !reason;
  byId("outage").textContent = reason && `${reason} This page keeps trying.`;
  byId("screen").className = reason ? "stale" : "";
  if (reason) setVerdict("ERROR", `Not connected since ${clock(answeredAt / 1000)}`);
}

/** @param {string} reason */
function signOut(reason) {
  keepToken(null);
  [overview, lags, refreshTimes, answeredAt] = [null, new Map(), [], 0];
  latestRequest++;
  showOutage("");
  setVerdict("OK", "");
  byId("whereabouts").textContent = "";
  byId("sign-in-error").textContent = reason;
  byId("screen").hidden = byId("sign-out").hidden = true;
  byId("sign-in").hidden = false;
  byId("token").focus();
}

/** @param {Overview} next */
function showAnswer(next) {
  const isFirst = overview === null;
  answeredAt = Date.now();
  remember(next);
  showOutage("");
  byId("screen").hidden = byId("sign-out").hidden = false;
  byId("sign-in").hidden = true;
  if (!isFirst) return render();
  showSearch();
  if (!next.nodes.some((item) => item.id === chosen)) return;
  graph.focus(String(chosen));
  choose(chosen);
}

async function load() {
  clearTimeout(timer);
  if (!hasToken()) return;
  const request = ++latestRequest;
  answeredAt = answeredAt || Date.now();
  // A server that hangs gives no error, and neither does a request that waits for a worker.
  let isWaiting = true;
  setTimeout(async () => {
    const reason = isWaiting && request === latestRequest ? await explainSilence() : "";
    if (reason && isWaiting && request === latestRequest) showOutage(reason);
  }, PATIENCE_MILLISECONDS);
  const item = overview ? overview.nodes.find((each) => each.id === chosen) : undefined;
  try {
    const [next, nextReport] = await Promise.all([ask("api/overview"), askAbout(item)]);
    if (request !== latestRequest) return;
    report = nextReport;
    showAnswer(next);
  } catch (error) {
    if (request !== latestRequest) return;
    if (error instanceof Refusal && [401, 403].includes(error.status)) return signOut(error.message);
    // After a timeout, the page has the reason already.
    if (!(error instanceof DOMException && error.name === "AbortError")) showOutage(describe(error));
  } finally {
    isWaiting = false;
  }
  timer = window.setTimeout(load, PERIOD_MILLISECONDS);
}

/** A token can come in the URL's fragment, which no server sees. It does not stay there. */
function start() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  if (fragment.get("token")) keepToken(fragment.get("token"));
  [overview, chosen, report] = [null, fragment.get("object"), null];
  byId("filter").value = fragment.get("find") || "";
  byId("only-problems").checked = fragment.has("problems");
  keepPlace();
  if (!hasToken()) return signOut("");
  setVerdict("WARNING", "Connecting…");
  load();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(byId("token").value.trim());
  byId("token").value = "";
  load();
});
byId("sign-out").addEventListener("click", () => signOut(""));
byId("filter").addEventListener("input", showSearch);
byId("filter").addEventListener("keydown", (event) => {
  const [first] = event.key === "Enter" ? search() : [];
  if (!first) return;
  // The button that gets the focus is not to be pressed by the same key.
  event.preventDefault();
  graph.focus(first.id);
  choose(first.id);
});
byId("only-problems").addEventListener("change", showSearch);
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
