// The dashboard's side of /api, and what comes from there.

/**
 * @typedef {"OK" | "WARNING" | "ERROR"} Severity
 * @typedef {{severity: Severity, component: string, id: ?string, object: string, problem: string,
 *            next_step: ?string}} Finding
 * @typedef {{id: string, kind: string, name: string, state: string, lag: ?number, severity: Severity,
 *            [fact: string]: any}} Item
 * @typedef {{database: string, role: string, admin_role: string, now: number,
 *            slot: ?{name: string, held_bytes: number},
 *            findings: Finding[], nodes: Item[], edges: [string, string][]}} Overview
 * @typedef {{at: number, seconds: number, action: ?string, rows_inserted: ?number, rows_deleted: ?number,
 *            note: ?string}} Refresh
 * @typedef {{explain: string[], query: string, history: Refresh[]}} TableReport
 */

const STORAGE_KEY = "trickle.token";

/** @param {?string} token */
export function keepToken(token) {
  if (token === null) sessionStorage.removeItem(STORAGE_KEY);
  else sessionStorage.setItem(STORAGE_KEY, token);
}

export const hasToken = () => sessionStorage.getItem(STORAGE_KEY) !== null;

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} path
 * @param {object} [body]
 */
export async function ask(path, body) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(sessionStorage.getItem(STORAGE_KEY) || "")}` };
  const response = await fetch(path, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers });
  const answer = await response.json();
  if (!response.ok) throw new Refusal(response.status, `${answer.message}. ${answer.hint || ""}`);
  return answer;
}

/** @param {unknown} error */
export const describe = (error) => (error instanceof Refusal ? error.message : "The server cannot be reached.");
