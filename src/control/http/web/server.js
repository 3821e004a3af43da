// The dashboard's side of /api, and what comes from there.

/**
 * @typedef {"OK" | "WARNING" | "ERROR"} Severity
 * @typedef {{severity: Severity, component: string, id: ?string, object: string, problem: string,
 *            next_step: ?string}} Finding
 * @typedef {{id: string, kind: string, name: string, state: string, lag: ?number, severity: Severity,
 *            [fact: string]: any}} Item
 * @typedef {{id: string, name: ?string, work: string, step: number, steps: number, rows: number,
 *            seconds: number}} Progress
 * @typedef {{database: string, role: string, admin_role: string, now: number,
 *            slot: ?{name: string, held_bytes: number},
 *            findings: Finding[], progress: Progress[], nodes: Item[], edges: [string, string][]}} Overview
 * @typedef {{at: number, seconds: number, action: ?string, rows_inserted: ?number, rows_deleted: ?number,
 *            note: ?string}} Refresh
 * @typedef {{number: number, kind: string, rows: number, bytes: ?number, last_seconds: number,
 *            total_seconds: number}} Stage
 * @typedef {{explain: string[], query: string, history: Refresh[], stages: Stage[], reads: Record<string, ?number>,
 *            rollup: ?Record<string, any>}} TableReport
 * @typedef {{holder: ?string, partitions: {number: number, holder: ?string, position: ?number}[],
 *            quarantine: {change_id: string, at: number, error: string}[]}} GroupReport
 * @typedef {TableReport | GroupReport | string | null} Report A string says why there is none.
 */

const STORAGE_KEY = "trickle.token";
/** Longer than the server lets a read wait for a worker and then run. */
const READ_TIMEOUT_MILLISECONDS = 35000;
const PAGE_TIMEOUT_MILLISECONDS = 1500;
const NO_WORKER =
  "No worker is free, or the one that has the request is slow. Look at trickle.tasks, or raise max_worker_processes.";

/** @param {?string} token */
export function keepToken(token) {
  if (token === null) sessionStorage.removeItem(STORAGE_KEY);
  else sessionStorage.setItem(STORAGE_KEY, token);
}

export const hasToken = () => sessionStorage.getItem(STORAGE_KEY) !== null;

/** @param {number} milliseconds */
function abortAfter(milliseconds) {
  const controller = new AbortController();
  setTimeout(() => controller.abort(), milliseconds);
  return controller.signal;
}

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {{sqlstate: ?string, message: string, hint: ?string}} answer
   */
  constructor(status, { sqlstate, message, hint }) {
    // Only a worker gives a SQLSTATE.
    super(status === 503 && !sqlstate ? NO_WORKER : `${message}. ${hint || ""}`);
    this.status = status;
    this.sqlstate = sqlstate;
  }
}

/**
 * @param {string} path
 * @param {object} [body] An action, which may take as long as it needs.
 */
export async function ask(path, body) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(sessionStorage.getItem(STORAGE_KEY) || "")}` };
  const response = await fetch(
    path,
    body
      ? { method: "POST", headers, body: JSON.stringify(body) }
      : { headers, signal: abortAfter(READ_TIMEOUT_MILLISECONDS) },
  );
  const answer = await response.json();
  if (!response.ok) throw new Refusal(response.status, answer);
  return answer;
}

/** @type {(item: Item | undefined) => Promise<Report>} */
export async function askAbout(item) {
  const name = item && (item.oid || (item.stream && item.id));
  return name ? ask(`api/table?name=${name}`).catch(describe) : null;
}

/** @param {unknown} error */
export const describe = (error) => (error instanceof Refusal ? error.message : "The server cannot be reached.");

/** Why a request has had no answer. The page itself is served without a worker, which tells the two causes apart. */
export const explainSilence = () =>
  fetch(".", { method: "HEAD", cache: "no-store", signal: abortAfter(PAGE_TIMEOUT_MILLISECONDS) })
    .then((response) => response.ok)
    .catch(() => false)
    .then((isUp) => (isUp ? NO_WORKER : "The server does not answer."));
