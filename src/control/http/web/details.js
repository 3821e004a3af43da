// The side panel: the chosen object, or else the database as a whole.
import { actionButtons } from "./actions.js";
import { barChart, lineChart } from "./charts.js";
import { button, bytes, clock, html, seconds, show } from "./dom.js";
import { kindOf, shortName } from "./graph.js";

/** @typedef {import("./server.js").Item} Item */
/** @typedef {import("./server.js").Overview} Overview */
/** @typedef {import("./server.js").TableReport} TableReport */
/** @typedef {import("./charts.js").Point} Point */

const number = (/** @type {number} */ value) => value.toLocaleString();

/** @type {[string, string, (value: any) => string][]} */
const FACTS = [
  ["schedule", "Schedule", String],
  ["lag", "Lag", (lag) => (lag ? seconds(lag) : "none")],
  ["refreshes", "Refreshes", number],
  ["buffer_bytes", "Change buffer", bytes],
  ["head", "Last position", number],
  ["queued_transactions", "Transactions to go", number],
  ["queued_bytes", "Queued", bytes],
  ["quarantined", "In quarantine", number],
  ["subscriptions", "Subscriptions", number],
  ["full_requeries", "Full requeries", number],
  ["key_requeries", "Requeries by key", number],
];

const heading = (/** @type {string} */ text) => html("h3", {}, text);
/** @type {(tag: string, ...cells: (Node | string)[]) => HTMLElement} */
const row = (tag, ...cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));

/** @param {TableReport} report */
function refreshes({ history }) {
  const points = history.map((each) => ({
    at: each.at,
    value: each.seconds,
    label: each.action || "FAILED",
    className: each.action ? "" : "ERROR",
  }));
  const lines = history
    .slice(-8)
    .reverse()
    .flatMap((each) => [
      row(
        "td",
        clock(each.at),
        (each.action || "failed").toLowerCase().replace("_", " "),
        each.action ? `+${number(each.rows_inserted || 0)} −${number(each.rows_deleted || 0)}` : "",
        seconds(each.seconds),
      ),
      ...(each.note ? [html("tr", {}, html("td", { colspan: 4, class: "quiet" }, each.note))] : []),
    ]);
  return [
    heading("Refresh time"),
    barChart("Refresh time", points),
    heading("History"),
    html("table", {}, row("th", "Started", "Action", "Rows", "Took"), ...lines),
  ];
}

export class Details {
  /**
   * @param {HTMLElement} root
   * @param {(id: string) => void} choose
   * @param {() => void} reload
   */
  constructor(root, choose, reload) {
    // Each part is replaced only when it changes.
    this.parts = [html("div"), html("div"), html("div")];
    this.choose = choose;
    this.reload = reload;
    root.replaceChildren(...this.parts);
  }

  /** @type {(overview: Overview, item: Item, lags: Point[], report: TableReport | string | null) => void} */
  showItem(overview, item, lags, report) {
    const notes = overview.findings.filter((finding) => finding.id === item.id);
    show(
      this.parts[0],
      html(
        "div",
        { class: "bar" },
        html("h2", {}, item.name),
        html("span", { class: `pill ${item.severity}` }, item.state),
      ),
      html("p", { class: "quiet" }, item.is_external ? "stream table, refreshed by its coordinator" : kindOf(item)),
      html("div", { class: "buttons" }, ...actionButtons(item, overview.admin_role, this.reload)),
    );
    const facts = FACTS.filter(([key]) => item[key] !== undefined && item[key] !== null);
    show(
      this.parts[1],
      ...notes.map((note) => html("p", { class: `note ${note.severity}` }, note.problem)),
      html(
        "dl",
        {},
        ...facts.flatMap(([key, label, format]) => [html("dt", {}, label), html("dd", {}, format(item[key]))]),
      ),
      ...(item.lag === null ? [] : [heading("Lag"), lineChart("Lag", lags)]),
      ...(report && typeof report === "object" ? refreshes(report) : []),
    );
    if (typeof report === "string") show(this.parts[2], html("p", { class: "note ERROR" }, report));
    else if (report)
      show(
        this.parts[2],
        heading("Explain"),
        html("pre", {}, report.explain.join("\n")),
        heading("Query"),
        html("pre", {}, report.query),
      );
    else show(this.parts[2]);
  }

  /** @type {(overview: Overview, lags: Point[], times: Point[]) => void} */
  showDatabase(overview, lags, times) {
    const behind = overview.nodes
      .filter((item) => item.lag)
      .sort((a, b) => Number(b.lag) - Number(a.lag))
      .slice(0, 6);
    const link = (/** @type {Item} */ item) => button(shortName(item), "link", () => this.choose(item.id), item.id);
    show(
      this.parts[0],
      html("h2", {}, overview.database),
      html("p", { class: "quiet" }, "Choose an object for its details and actions."),
    );
    show(
      this.parts[1],
      heading("Greatest lag"),
      lineChart("Greatest lag", lags),
      heading("Slowest new refresh"),
      barChart("Slowest new refresh", times),
      heading("Furthest behind"),
      behind.length === 0
        ? html("p", { class: "quiet" }, "Everything is up to date.")
        : html("table", {}, ...behind.map((item) => row("td", link(item), kindOf(item), seconds(Number(item.lag))))),
    );
    if (!overview.slot) return show(this.parts[2]);
    /** @type {Item} */
    const slot = { id: "slot", kind: "slot", name: overview.slot.name, state: "", lag: null, severity: "OK" };
    show(
      this.parts[2],
      heading("Replication slot"),
      html("p", {}, `${slot.name} holds back ${bytes(overview.slot.held_bytes)} of WAL.`),
      html("div", { class: "buttons" }, ...actionButtons(slot, overview.admin_role, this.reload)),
    );
  }
}
