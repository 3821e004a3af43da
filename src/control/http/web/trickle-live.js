// Keeps an array in step with a live query. trickle-live.d.ts describes it.
//
// It reads the event stream with fetch() rather than EventSource, which cannot send a header, hides the status of a
// refusal, and gives up after one.

/** @typedef {import("./trickle-live").LiveEvent<any>} LiveEvent */
/** @typedef {import("./trickle-live").LiveError} LiveError */

// The server sends something every few seconds, so this much silence is a connection that has died unnoticed.
const SILENCE_MILLISECONDS = 30000;
const [FIRST_DELAY_MILLISECONDS, LONGEST_DELAY_MILLISECONDS] = [250, 10000];

/**
 * An integer that no JavaScript number can hold becomes a string. Rounded, two keys could be taken for one.
 * @param {string} json
 */
function parse(json) {
  const isInexact = (/** @type {string} */ token) => /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token));
  const tokens = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
  return JSON.parse(json.replace(tokens, (token) => (isInexact(token) ? `"${token}"` : token)));
}

/** @type {(rows: any[], change: LiveEvent) => any[]} */
function apply(rows, { event, key, row_index: index, data }) {
  if (event === "INITIAL" || event === "RESET") return [...data];
  const hasKey = (/** @type {any} */ row) =>
    Object.entries(key || {}).every(([name, value]) => JSON.stringify(row[name]) === JSON.stringify(value));
  const [old] = event === "ADD" ? [] : rows.splice(event === "REORDER" ? rows.findIndex(hasKey) : Number(index), 1);
  if (event !== "REMOVE") rows.splice(Number(index), 0, event === "REORDER" ? old : data);
  return rows;
}

/**
 * Calls `take` with the fields of each message, and with none for a keep-alive.
 * @param {Response} response
 * @param {(fields: Record<string, string>) => void} take
 */
async function readMessages(response, take) {
  const reader = /** @type {ReadableStream<Uint8Array>} */ (response.body).getReader();
  const decoder = new TextDecoder();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const messages = (rest + decoder.decode(chunk.value, { stream: true })).split("\n\n");
    rest = messages.pop() || "";
    take({});
    for (const message of messages)
      take(
        Object.fromEntries(
          message.split("\n").map((line) => [line.split(":", 1)[0], line.slice(line.indexOf(":") + 2)]),
        ),
      );
  }
}

/** @type {import("./trickle-live").follow} */
export function follow(url, { token, parameters, onChange = () => {}, onState = () => {} }) {
  const address = new URL(url, globalThis.location && location.href);
  if (parameters) address.searchParams.set("parameters", JSON.stringify(parameters));
  let connection = new AbortController();
  let accessToken = "";
  /** That of the last whole diff. */
  let resumeToken = "";
  let delay = FIRST_DELAY_MILLISECONDS;
  const result = {
    rows: /** @type {any[]} */ ([]),
    state: /** @type {import("./trickle-live").LiveState} */ ("connecting"),
    close: () => enter("closed"),
  };

  /**
   * @param {import("./trickle-live").LiveState} state
   * @param {LiveError} [error]
   */
  function enter(state, error) {
    if (result.state === "closed") return;
    if (state === "closed") connection.abort();
    result.state = state;
    // What a caller's function throws is no fault of the connection.
    queueMicrotask(() => onState(state, error));
  }

  /**
   * Until the stream ends.
   * @returns {Promise<LiveError>}
   */
  async function listen() {
    accessToken = accessToken || (typeof token === "function" ? await token() : token);
    const own = (connection = new AbortController());
    if (result.state === "closed") own.abort();
    const headers = {
      Authorization: `Bearer ${accessToken}`,
      ...(resumeToken ? { "Last-Event-ID": resumeToken } : {}),
    };
    let watchdog = setTimeout(() => own.abort(), SILENCE_MILLISECONDS);
    try {
      const response = await fetch(address.href, { headers, signal: own.signal });
      if (!response.ok) return { ...(await response.json()), status: response.status };
      /** @type {LiveEvent[]} */
      const pending = [];
      let ending = { status: 0, sqlstate: null, message: "the stream has ended" };
      await readMessages(response, ({ id, event, data, "": comment }) => {
        clearTimeout(watchdog);
        watchdog = setTimeout(() => own.abort(), SILENCE_MILLISECONDS);
        delay = FIRST_DELAY_MILLISECONDS;
        // The response alone does not say so, since a stream that waits for a lock has one too.
        if (result.state !== "open" && (id || comment === "keep-alive")) enter("open");
        if (event === "FAILED") ending = { ...JSON.parse(data), status: 0 };
        if (!id || own.signal.aborted || !pending[pending.push(parse(data)) - 1].is_last) return;
        const events = pending.splice(0);
        const rows = (result.rows = events.reduce(apply, [...result.rows]));
        resumeToken = id;
        queueMicrotask(() => result.state === "closed" || onChange(rows, events));
      });
      return ending;
    } finally {
      clearTimeout(watchdog);
      own.abort();
    }
  }

  /**
   * Returns whether to try again.
   * @param {LiveError} error
   */
  function recover({ status, sqlstate }) {
    if (status === 401) accessToken = "";
    // Its key was retired, or the new access token has another scope.
    if (sqlstate === "TK060") resumeToken = "";
    return status === 401 ? typeof token === "function" : sqlstate === "TK060" || ![400, 403, 404].includes(status);
  }

  (async () => {
    while (result.state !== "closed") {
      const error = await listen().catch((cause) => ({ status: 0, sqlstate: null, message: String(cause) }));
      enter(recover(error) ? "reconnecting" : "closed", error);
      // At random, so that the clients of a server which has restarted do not all come back at once.
      await new Promise((resolve) => setTimeout(resolve, delay * (1 + Math.random())));
      delay = Math.min(2 * delay, LONGEST_DELAY_MILLISECONDS);
    }
  })();
  return result;
}
