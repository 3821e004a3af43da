// What an operator can do to each kind of object, and the dialog that asks first.
import { button, byId } from "./dom.js";
import { ask, describe } from "./server.js";

/** @typedef {import("./server.js").Item} Item */
/** @typedef {{action: string, label: string, consequence: string, isGrave?: boolean}} Action */

/** @type {Record<string, Omit<Action, "action">>} */
const ACTIONS = {
  pause: { label: "Pause", consequence: "It falls behind until it is resumed. Its changes are kept for it." },
  resume: { label: "Resume", consequence: "It goes on from where it stopped." },
  refresh: { label: "Refresh", consequence: "It is brought up to date now, with the stream tables that it reads." },
  repair: {
    label: "Repair",
    consequence: "Its capture is mended, and it is built anew. That takes as long as its query.",
  },
  retry: { label: "Retry", consequence: "The change that stopped it is tried again." },
  quarantine: { label: "Quarantine", consequence: "The change that stopped it is set aside, and it goes on without." },
  rewind: { label: "Rewind", consequence: "Its readers get every retained change again.", isGrave: true },
  reseed: { label: "Reseed", consequence: "Its readers start again from a new snapshot.", isGrave: true },
  remove: { label: "Remove", consequence: "Its readers lose their place. This cannot be undone.", isGrave: true },
  drop: {
    label: "Drop slot",
    consequence: "Tables that are captured from the WAL go back to triggers.",
    isGrave: true,
  },
};

/** @param {Item} item */
function actionsFor(item) {
  const toggle = item.state === "ACTIVE" || item.state === "RETRYING" ? "pause" : "resume";
  switch (item.kind) {
    case "stream_table":
      return item.is_external ? [] : [item.state === "SUSPENDED" ? "resume" : "pause", "refresh", "repair"];
    case "group":
      return [...(item.state === "RESEED_REQUIRED" ? [] : [toggle]), "rewind", "reseed", "remove"];
    case "transformation":
    case "sync":
      return item.poison_change ? ["retry", "quarantine"] : [toggle];
    default:
      return item.kind === "slot" ? ["drop"] : [];
  }
}

/** @type {(item: Item, action: string, done: () => void) => void} */
function confirm(item, action, done) {
  const { label, consequence, isGrave } = ACTIONS[action];
  const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("confirmation"));
  const [typed, proceed, failure] = ["typed", "proceed", "action-error"].map(byId);
  const name = item.own_name || item.name;
  byId("confirmation-title").textContent = `${label} ${item.name}?`;
  byId("consequence").textContent = consequence;
  byId("expected").textContent = name;
  byId("typing").hidden = !isGrave;
  byId("cancel").onclick = () => dialog.close();
  typed.value = failure.textContent = "";
  proceed.textContent = label;
  proceed.className = isGrave ? "primary danger" : "primary";
  const arm = () => (proceed.disabled = Boolean(isGrave) && typed.value !== name);
  typed.oninput = arm;
  arm();
  dialog.onsubmit = async (event) => {
    event.preventDefault();
    const question = dialog.onsubmit;
    proceed.disabled = true;
    const body = {
      kind: item.kind,
      action,
      target: String(item.oid || name),
      stream: item.stream,
      confirm: typed.value,
    };
    const problem = await ask("api/action", { ...body, change_id: item.poison_change }).then(() => "", describe);
    done();
    // It may have been closed meanwhile, and be asking about something else.
    if (dialog.onsubmit !== question) return;
    failure.textContent = problem;
    arm();
    if (!problem) dialog.close();
  };
  dialog.showModal();
}

/** @type {(item: Item, adminRole: string, done: () => void) => HTMLElement[]} */
export function actionButtons(item, adminRole, done) {
  return actionsFor(item)
    .filter((action) => adminRole === "trickle_admin" || (adminRole === "trickle_operator" && !ACTIONS[action].isGrave))
    .map((action) => {
      const { label, isGrave } = ACTIONS[action];
      return button(
        label,
        isGrave ? "danger" : "",
        () => confirm(item, action, done),
        `${item.id} ${item.poison_change} ${action}`,
      );
    });
}
