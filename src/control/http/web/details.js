// The side panel: the chosen object, or else the database as a whole.
import { actionButtons } from "./actions.js";
import { barChart, lineChart } from "./charts.js";
import { button, bytes, clock, counted, html, seconds, show } from "./dom.js";
import { kindOf, shortName } from "./graph.js";

/** @typedef {import("./server.js").Item} Item */
/** @typedef {import("./server.js").Overview} Overview */
/** @typedef {import("./server.js").TableReport} TableReport */
/** @typedef {import("./server.js").GroupReport} GroupReport */
/** @typedef {import("./server.js").Report} Report */
/** @typedef {import("./server.js").Progress} Progress */
/** @typedef {import("./charts.js").Point} Point */

const number = (/** @type {number} */ value) => value.toLocaleString();

/** @type {[string, string, (value: any) => string][]} */
const FACTS = [
  ["schedule", "Schedule", String],
  ["lag", "Lag", (lag) => (lag ? seconds(lag) : "none")],
  ["refreshes", "Refreshes", number],
  ["is_fresh", "Reads", (isFresh) => (isFresh ? "fresh" : "stored")],
  ["merged_reads", "Fresh reads, merged", number],
  ["evaluated_reads", "Fresh reads, by query", number],
  ["frozen_range", "Frozen", String],
  ["late_inserts", "Late inserts", number],
  ["late_deletes", "Late deletes", number],
  ["doubtful_range", "In doubt", String],
  ["holder", "Held by", String],
  ["snapshot_rows", "Reading a snapshot", (rows) => counted(rows, "row")],
  ["backfilling", "Backfilling", (tables) => tables.join(", ")],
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

const noteRow = (/** @type {string} */ text) => html("tr", {}, html("td", { colspan: 4, class: "quiet" }, text));

/** @type {(title: string, columns: string[], rows: HTMLElement[]) => HTMLElement[]} */
const listing = (title, columns, rows) =>
  rows.length === 0 ? [] : [heading(title), html("table", { "aria-label": title }, row("th", ...columns), ...rows)];

/** @param {Record<string, any>} values */
function facts(values) {
  const known = FACTS.filter(([key]) => values[key] !== undefined && values[key] !== null);
  return html(
    "dl",
    {},
    ...known.flatMap(([key, label, format]) => [html("dt", {}, label), html("dd", {}, format(values[key]))]),
  );
}

/** @param {Progress} progress */
function progressBar({ name, work, step, steps, rows, seconds: time }) {
  const what = `${work === "REFRESH" ? "Refresh" : "Snapshot"} of ${name || "a new table"}`;
  return html(
    "label",
    { class: "running" },
    `${what}: step ${step} of ${steps}, ${counted(rows, "row")} in ${seconds(time)}`,
    // The step that it is at counts as half done.
    html("progress", step > 0 ? { value: step - 0.5, max: steps } : {}),
  );
}

/** @param {TableReport} report */
const stages = (report) =>
  listing(
    "Stages",
    ["Stage", "Rows", "Size", "Last", "In all"],
    report.stages.map((stage) =>
      row(
        "td",
        `${stage.number} ${stage.kind.toLowerCase()}`,
        number(stage.rows),
        stage.bytes === null ? "locked" : bytes(stage.bytes),
        seconds(stage.last_seconds),
        seconds(stage.total_seconds),
      ),
    ),
  );

/** @type {(item: Item, report: GroupReport) => HTMLElement[]} */
const partitionsAndQuarantine = (item, { partitions, quarantine }) => [
  ...listing(
    "Partitions",
    ["Partition", "Holder", "Acknowledged"],
    partitions.map(({ number: place, holder, position }) =>
      row("td", String(place), holder || (item.kind === "group" ? "nobody" : "a worker"), number(position || 0)),
    ),
  ),
  ...listing(
    item.kind === "group" ? "Dead letters" : "Quarantine",
    ["Change", "Since"],
    quarantine.flatMap((each) => [row("td", each.change_id, clock(each.at)), noteRow(each.error)]),
  ),
];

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
      ...(each.note ? [noteRow(each.note)] : []),
    ]);
  return [
    heading("Refresh time"),
    barChart("Refresh time", points),
    ...listing("History", ["Started", "Action", "Rows", "Took"], lines),
  ];
}

export class Details {
  /**
   * @param {HTMLElement} root
   * @param {(id: ?string) => void} choose
   * @param {() => void} reload
   */
  constructor(root, choose, reload) {
    // Each part is replaced only when it changes.
    this.parts = [html("div"), html("div"), html("div")];
    this.choose = choose;
    this.reload = reload;
    root.replaceChildren(...this.parts);
  }

  /** @type {(overview: Overview, item: Item, lags: Point[], report: Report) => void} */
  showItem(overview, item, lags, report) {
    const notes = overview.findings.filter((finding) => finding.id === item.id && finding.severity !== "OK");
    const table = report && typeof report === "object" && "history" in report ? report : null;
    const group = report && typeof report === "object" && "partitions" in report ? report : null;
    show(
      this.parts[0],
      html(
        "div",
        { class: "bar" },
        html("h2", {}, item.name),
        html("span", { class: `pill ${item.severity}` }, item.state),
      ),
      html("p", { class: "quiet" }, item.is_external ? "stream table, refreshed by its coordinator" : kindOf(item)),
      html(
        "div",
        { class: "buttons" },
        ...actionButtons(item, overview.admin_role, this.reload),
        button("Close", "link close", () => this.choose(null)),
      ),
    );
    show(
      this.parts[1],
      ...notes.map(({ severity, problem, next_step: nextStep }) =>
        html("div", { class: `note ${severity}` }, problem, html("p", { class: "quiet" }, nextStep || "")),
      ),
      ...(item.progress ? [progressBar(item.progress)] : []),
      facts({ ...item, ...group, ...(table && table.rollup), ...(table && item.is_fresh ? table.reads : {}) }),
      ...(group ? partitionsAndQuarantine(item, group) : []),
      ...(table ? stages(table) : []),
      ...(item.lag === null ? [] : [heading("Lag"), lineChart("Lag", lags)]),
      ...(table ? refreshes(table) : []),
    );
    if (typeof report === "string") show(this.parts[2], html("p", { class: "note ERROR" }, report));
    else if (table)
      show(
        this.parts[2],
        heading("Explain"),
        html("pre", {}, table.explain.join("\n")),
        heading("Query"),
        html("pre", {}, table.query),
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
      ...overview.progress.map(progressBar),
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
