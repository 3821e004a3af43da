// What an operator can do to each kind of object, and the dialog that asks first.
import { button, byId } from "./dom.js";
import { Refusal, ask, describe } from "./server.js";

/** @typedef {import("./server.js").Item} Item */
/** @typedef {{action: string, label: string, consequence: string, isGrave?: boolean}} Action */

const QUERY_CANCELED = "57014";
const STOP_PERIOD_MILLISECONDS = 200;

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

/** An action that has been sent, and can be stopped until it is answered. */
class Run {
  /** @param {object} body */
  constructor(body) {
    this.id = crypto.getRandomValues(new Uint32Array(4)).join("-");
    this.isOver = this.isStopping = false;
    /** What the operator has yet to be told. Empty if it did as asked. @type {Promise<string>} */
    this.outcome = ask("api/action", { ...body, id: this.id })
      .then(
        () => (this.isStopping ? "It had finished before it could be stopped." : ""),
        (error) =>
          this.isStopping && error instanceof Refusal && error.sqlstate === QUERY_CANCELED ? "" : describe(error),
      )
      .finally(() => (this.isOver = true));
  }

  /** It asks again and again, since the action may still be waiting for a worker. */
  async stop() {
    if (this.isStopping) return;
    this.isStopping = true;
    while (!this.isOver) {
      await ask("api/action", { kind: "action", action: "stop", target: this.id }).catch(describe);
      await new Promise((resolve) => setTimeout(resolve, STOP_PERIOD_MILLISECONDS));
    }
  }
}

/** @type {(item: Item, action: string, done: () => void) => void} */
function confirm(item, action, done) {
  const { label, consequence, isGrave } = ACTIONS[action];
  const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("confirmation"));
  const [typed, cancel, leave, proceed] = ["typed", "cancel", "leave", "proceed"].map(byId);
  const name = item.own_name || item.name;
  /** @type {?Run} */
  let run = null;
  const update = (failure = "") => {
    proceed.disabled = Boolean(run) || (Boolean(isGrave) && typed.value !== name);
    leave.hidden = !run || run.isStopping;
    byId("action-state").textContent = !run ? "" : run.isStopping ? "Stopping…" : "It is running. Cancel stops it.";
    byId("action-error").textContent = failure;
  };
  byId("confirmation-title").textContent = `${label} ${item.name}?`;
  byId("consequence").textContent = consequence;
  byId("expected").textContent = name;
  byId("typing").hidden = !isGrave;
  typed.value = "";
  typed.oninput = () => update();
  proceed.textContent = label;
  proceed.className = isGrave ? "primary danger" : "primary";
  leave.onclick = () => dialog.close();
  cancel.onclick = () => {
    if (!run || run.isStopping) return dialog.close();
    run.stop();
    update();
  };
  dialog.onsubmit = async (event) => {
    event.preventDefault();
    const question = dialog.onsubmit;
    run = new Run({
      kind: item.kind,
      action,
      target: String(item.oid || name),
      stream: item.stream,
      confirm: typed.value,
      change_id: item.poison_change,
    });
    update();
    cancel.focus();
    const problem = await run.outcome;
    run = null;
    done();
    // It may have been closed meanwhile, and be asking about something else.
    if (dialog.onsubmit !== question) return problem && alert(`${label} ${item.name}: ${problem}`);
    update(problem);
    if (!problem) dialog.close();
    else if (!dialog.open) dialog.showModal();
  };
  update();
  dialog.showModal();
}

// That is the Escape key.
byId("confirmation").addEventListener("cancel", (event) => {
  event.preventDefault();
  byId("cancel").click();
});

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
