// A page of an application. The URL's fragment gives it the server's address. Its own backend gives it an access token
// at /token, and another whenever that one has expired.
import { follow } from "./trickle-live.js";

const given = new URLSearchParams(location.hash.slice(1));
const [board, state] = ["board", "state"].map((id) => document.getElementById(id));
const money = new Intl.NumberFormat("en", { style: "currency", currency: "EUR" });

/** By the customer's id, so that a line which moves is still the same element, and glides. */
const lines = new Map();

function lineFor(id) {
  if (!lines.has(id)) {
    const line = document.createElement("div");
    line.setAttribute("role", "listitem");
    line.append(...["span", "b", "small", "data"].map((tag) => document.createElement(tag)));
    lines.set(id, line);
    board.append(line);
  }
  return lines.get(id);
}

function draw(rows) {
  for (const [id, line] of lines)
    if (!rows.some((row) => row.id === id)) {
      line.remove();
      lines.delete(id);
    }
  rows.forEach((row, index) => {
    const line = lineFor(row.id);
    const texts = [index + 1, row.name, row.region, money.format(row.total)];
    texts.forEach((text, i) => (line.children[i].textContent = text));
    line.setAttribute("aria-posinset", index + 1);
    line.style.setProperty("--place", index);
    line.style.setProperty("--share", row.total / rows[0].total);
  });
}

follow(`${given.get("server")}/live/leaderboard`, {
  token: () => fetch("token").then((response) => response.text()),
  onChange: draw,
  onState(now, error) {
    state.className = now;
    state.textContent = now === "open" ? "live" : now === "closed" ? error.message : now;
  },
});
