// Two small charts of times in seconds.
import { clock, html, seconds, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [366, 120, 50, 8, 100];

/** @typedef {{at: number, value: number, label?: string, className?: string}} Point */

/**
 * @param {string} title
 * @param {Point[]} points
 * @param {(y: (value: number) => number) => SVGElement[]} draw
 */
function chart(title, points, draw) {
  const most = Math.max(0.001, ...points.map((point) => point.value));
  const power = 10 ** Math.floor(Math.log10(most));
  const top = power * ([1, 2, 4, 6].find((step) => step * power >= most) || 10);
  const y = (/** @type {number} */ value) => BOTTOM - ((BOTTOM - TOP) * value) / top;
  const last = points[points.length - 1];
  return svg(
    "svg",
    {
      class: "chart",
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      role: "img",
      "aria-label": `${title}: at most ${seconds(most)}`,
    },
    ...[0, top / 2, top].flatMap((value) => [
      svg("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, value === 0 ? "0" : seconds(value)),
    ]),
    svg("text", { x: LEFT, y: HEIGHT - 4 }, clock(points[0].at)),
    svg("text", { x: WIDTH, y: HEIGHT - 4, "text-anchor": "end" }, clock(last.at)),
    ...draw(y),
  );
}

/** @type {(title: string, points: Point[]) => Element} */
export function lineChart(title, points) {
  if (points.length < 2) return html("p", { class: "quiet" }, "Watching…");
  const [first, last] = [points[0].at, points[points.length - 1].at];
  return chart(title, points, (y) => {
    const curve = points.map(
      (point) => `${LEFT + ((WIDTH - LEFT) * (point.at - first)) / (last - first)},${y(point.value)}`,
    );
    return [
      svg("polygon", { class: "area", points: [`${LEFT},${BOTTOM}`, ...curve, `${WIDTH},${BOTTOM}`].join(" ") }),
      svg("polyline", { class: "curve", points: curve.join(" ") }),
    ];
  });
}

/** @type {(title: string, points: Point[]) => Element} */
export function barChart(title, points) {
  if (points.length === 0) return html("p", { class: "quiet" }, "There has been none yet.");
  const step = (WIDTH - LEFT) / points.length;
  const width = Math.min(step * 0.75, 18);
  return chart(title, points, (y) =>
    points.map((point, i) => {
      const height = Math.max(BOTTOM - y(point.value), 1.5);
      const box = {
        x: LEFT + (i + 0.5) * step - width / 2,
        y: BOTTOM - height,
        width,
        height,
        class: point.className || "",
      };
      return svg("rect", box, svg("title", {}, `${point.label}: ${seconds(point.value)}`));
    }),
  );
}
