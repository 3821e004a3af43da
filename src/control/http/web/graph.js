// The dependency graph: a column for each step from the sources, and a button for each object.
import { html, seconds, svg } from "./dom.js";

/** @typedef {import("./server.js").Item} Item */
/** @typedef {{item: Item, column: number, row: number, up: Place[], down: Place[], button: HTMLElement}} Place */

const [LEAST_WIDTH, HEIGHT, GAP, ROW] = [164, 46, 30, 58];
/** As in dashboard.css: the font of a node's name, and the room that its padding and borders take. */
const [NAME_FONT, NAME_MARGIN] = ["600 13px system-ui, sans-serif", 28];

/** @param {Item} item */
export const kindOf = (item) => item.kind.replace("_", " ");
/** @param {Item} item */
export const shortName = (item) => item.name.replace(/^public\./, "");

const label = (/** @type {Item} */ item) => item.own_name || shortName(item);

/** @param {Item} item */
function caption(item) {
  if (item.progress) return `running · step ${item.progress.step} of ${item.progress.steps}`;
  const state = item.state === "ACTIVE" ? [] : [item.state.toLowerCase().replace("_", " ")];
  // Room is short, and trouble matters more than the kind.
  const kind = state.length > 0 && item.severity !== "OK" ? [] : [kindOf(item)];
  return [...kind, ...state, ...(item.lag ? [seconds(item.lag)] : [])].join(" · ");
}

/**
 * The ids of the chosen items, of all that they come from, and of all that comes from them.
 * @param {Item[]} chosen
 * @param {[string, string][]} edges
 */
export function lineage(chosen, edges) {
  const reach = (/** @type {number} */ from) => {
    /** @type {Map<string, string[]>} */
    const next = new Map(edges.map((edge) => [edge[from], []]));
    for (const edge of edges) (next.get(edge[from]) || []).push(edge[1 - from]);
    const found = new Set(chosen.map((item) => item.id));
    for (const id of found) (next.get(id) || []).forEach((other) => found.add(other));
    return found;
  };
  return new Set([...reach(0), ...reach(1)]);
}

/**
 * An object shares its row with the first that it feeds, so chains are straight and no two objects meet.
 * @param {Place[]} places
 */
function arrange(places) {
  /** @type {(place: Place) => number} */
  const column = (place) => {
    if (place.column < 0) {
      place.column = 0;
      place.column = Math.max(-1, ...place.up.map(column)) + 1;
    }
    return place.column;
  };
  places.forEach(column);
  let rows = 0;
  const visit = (/** @type {Place} */ place) => {
    if (place.row >= 0) return;
    place.row = rows;
    place.down.forEach(visit);
    rows = Math.max(rows, place.row + 1);
  };
  [...places].sort((a, b) => a.column - b.column).forEach(visit);
  return rows;
}

/**
 * Where each column begins, and how wide it has to be for its longest name.
 * @param {Place[]} places
 */
function measureColumns(places) {
  const ruler = /** @type {CanvasRenderingContext2D} */ (document.createElement("canvas").getContext("2d"));
  ruler.font = NAME_FONT;
  /** @type {number[]} */
  const widths = [];
  for (const { item, column } of places)
    widths[column] = Math.max(widths[column] || LEAST_WIDTH, ruler.measureText(label(item)).width + NAME_MARGIN);
  let end = -GAP;
  return Array.from(widths, (width = 0) => ({ left: end + GAP, width, right: (end += GAP + width) }));
}

export class Graph {
  /**
   * @param {HTMLElement} root
   * @param {(id: string) => void} choose
   */
  constructor(root, choose) {
    this.root = root;
    this.choose = choose;
    this.shape = "";
    /** @type {Map<string, Place>} */
    this.places = new Map();
    /** @type {[Place, Place, SVGElement][]} */
    this.wires = [];
    root.addEventListener("keydown", (event) => this.move(event));
    root.addEventListener("focusin", (event) => this.enterAt(event.target));
  }

  /**
   * The graph is one stop for the Tab key, however many objects it has.
   * @param {?EventTarget} stop
   */
  enterAt(stop) {
    if (stop === this.root) return;
    for (const { button } of this.places.values()) button.tabIndex = button === stop ? 0 : -1;
  }

  /** @type {(items: Item[], edges: [string, string][], chosen: ?string, found: Item[]) => void} */
  show(items, edges, chosen, found) {
    const shape = JSON.stringify([items.map((item) => [item.id, item.name]), edges]);
    if (shape !== this.shape) this.build(items, edges);
    this.shape = shape;
    for (const item of items) {
      const place = /** @type {Place} */ (this.places.get(item.id));
      place.item = item;
      place.button.className = `node ${item.severity} ${found.includes(item) ? "found" : ""}`;
      place.button.title = item.name;
      place.button.setAttribute("aria-pressed", String(item.id === chosen));
      place.button.setAttribute("aria-label", `${item.name}, ${caption(item)}, ${item.severity}`);
      place.button.children[0].textContent = label(item);
      place.button.children[1].textContent = caption(item);
    }
    for (const [from, to, wire] of this.wires)
      wire.setAttribute(
        "class",
        `${to.item.severity} ${[from.item.id, to.item.id].includes(chosen || "") ? "chosen" : ""}`,
      );
  }

  /** @type {(items: Item[], edges: [string, string][]) => void} */
  build(items, edges) {
    const focused = this.focused();
    const entry = [...this.places.values()].find((place) => place.button.tabIndex === 0);
    this.places = new Map();
    for (const item of items) {
      const button = html("button", { type: "button", tabindex: -1 }, html("b"), html("small"));
      button.addEventListener("click", () => this.choose(item.id));
      this.places.set(item.id, { item, column: -1, row: -1, up: [], down: [], button });
    }
    this.wires = [];
    for (const [from, to] of edges.map((edge) => edge.map((id) => this.places.get(id))))
      if (from && to) {
        from.down.push(to);
        to.up.push(from);
        this.wires.push([from, to, svg("path")]);
      }
    const places = [...this.places.values()];
    for (const place of places)
      place.down.sort((a, b) => a.item.name.localeCompare(b.item.name, [], { numeric: true }));
    const rows = arrange(places);
    places.sort((a, b) => a.column - b.column || a.row - b.row);
    const columns = measureColumns(places);
    for (const { button, column, row } of places)
      Object.assign(button.style, {
        left: `${columns[column].left}px`,
        top: `${row * ROW}px`,
        width: `${columns[column].width}px`,
        height: `${HEIGHT}px`,
      });
    for (const [from, to, wire] of this.wires) {
      const [x, y, endX, endY] = [
        columns[from.column].right,
        from.row * ROW + HEIGHT / 2,
        columns[to.column].left,
        to.row * ROW + HEIGHT / 2,
      ];
      const middle = x + GAP / 2;
      wire.setAttribute("d", `M${x},${y} C${middle},${y} ${middle},${endY} ${x + GAP},${endY} H${endX}`);
    }
    if (places.length === 0)
      return this.root.replaceChildren(html("p", { class: "quiet" }, "There is nothing to show."));

    const wiring = svg("svg", { "aria-hidden": "true" }, ...this.wires.map(([, , wire]) => wire));
    const canvas = html("div", { class: "canvas" }, wiring, ...places.map((place) => place.button));
    Object.assign(canvas.style, {
      width: `${columns[columns.length - 1].right}px`,
      height: `${rows * ROW}px`,
    });
    const { button } = (entry && this.places.get(entry.item.id)) || places[0];
    button.tabIndex = 0;
    this.root.replaceChildren(canvas);
    if (focused) button.focus({ preventScroll: true });
  }

  focused() {
    return [...this.places.values()].find((place) => place.button === document.activeElement);
  }

  /**
   * Scrolls the graph, but not the page, to the object, and has the Tab key come in there.
   * @param {string} id
   */
  reveal(id) {
    const place = this.places.get(id);
    if (!place) return;
    const { offsetLeft, offsetTop, offsetWidth } = place.button;
    const { clientWidth, clientHeight } = this.root;
    const margin = Math.max(clientWidth - offsetWidth, 0) / 2;
    this.root.scrollTo(offsetLeft - margin, offsetTop - (clientHeight - HEIGHT) / 2);
    this.enterAt(place.button);
  }

  /** @param {string} id */
  focus(id) {
    const place = this.places.get(id);
    (place ? place.button : this.root).focus();
  }

  /** @param {KeyboardEvent} event */
  move(event) {
    const here = this.focused();
    if (!here) return;
    const column = [...this.places.values()]
      .filter((place) => place.column === here.column)
      .sort((a, b) => a.row - b.row);
    const step = (/** @type {number} */ by) =>
      column[Math.max(0, Math.min(column.indexOf(here) + by, column.length - 1))];
    /** @type {Record<string, Place>} */
    const targets = {
      ArrowLeft: here.up[0] || here,
      ArrowRight: here.down[0] || here,
      ArrowUp: step(-1),
      ArrowDown: step(1),
      PageUp: step(-10),
      PageDown: step(10),
      Home: step(-Infinity),
      End: step(Infinity),
    };
    if (!(event.key in targets)) return;
    event.preventDefault();
    targets[event.key].button.focus();
  }
}
