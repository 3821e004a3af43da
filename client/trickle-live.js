// Keeps arrays in step with live queries. trickle-live.d.ts describes it, and docs/http.md the messages.
//
// All the queries of one server share a WebSocket. A *subscription* on it is for one query, or for those of a group.

/** @typedef {import("./trickle-live.js").LiveEvent<any>} LiveEvent */
/** @typedef {import("./trickle-live.js").LiveError} LiveError */
/** @typedef {import("./trickle-live.js").LiveOptions<any>} LiveOptions */
/** @typedef {import("./trickle-live.js").LiveState} LiveState */

// The server sends something every few seconds, so this much silence is a connection that has died unnoticed.
const SILENCE_MILLISECONDS = 15000;
const TOKEN_MILLISECONDS = 10000;
const [FIRST_DELAY_MILLISECONDS, LONGEST_DELAY_MILLISECONDS] = [250, 10000];
const MAX_PARAMETERS_LENGTH = 16384;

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
 * As pg_visible_in_snapshot().
 * @param {string | null} snapshot
 * @param {bigint} xid
 */
function sees(snapshot, xid) {
  if (!snapshot) return false;
  const [, xmax, running] = snapshot.split(":");
  return xid < BigInt(xmax) && !running.split(",").includes(String(xid));
}

/** @type {(cause: unknown) => LiveError} */
function failure(cause) {
  return { status: 0, sqlstate: null, message: cause instanceof Error ? cause.message : String(cause) };
}

/**
 * The server could not tell which query such parameters are of, and would end their whole group or connection.
 * @param {unknown} parameters
 * @returns {LiveError | undefined}
 */
function faultIn(parameters) {
  try {
    const json = JSON.stringify(parameters) || "";
    if (json.length > MAX_PARAMETERS_LENGTH) throw new Error("the parameters take more than 16 kB");
    if (/\\u(0000|d[89a-f])/.test(json.replace(/\\\\/g, "")))
      throw new Error("a parameter has a null character, or half of a surrogate pair");
    return undefined;
  } catch (cause) {
    return { ...failure(cause), status: 400, sqlstate: "22023" };
  }
}

/**
 * What each function has last been asked for, so that the queries which share it ask once.
 * @type {WeakMap<Function, Promise<string>>}
 */
const tokens = new WeakMap();

/** @param {LiveOptions["token"]} source */
function tokenOf(source) {
  if (typeof source !== "function") return Promise.resolve(source);
  const known = tokens.get(source);
  if (known) return known;
  /** @type {ReturnType<typeof setTimeout>} */
  let timer;
  /** @type {Promise<string>} */
  const asked = new Promise((resolve, reject) => {
    timer = setTimeout(reject, TOKEN_MILLISECONDS, "the token function has not answered");
    Promise.resolve().then(source).then(resolve, reject);
  })
    .finally(() => clearTimeout(timer))
    .then((answer) => {
      // As when a backend answers with its error page.
      if (typeof answer !== "string" || !/^[\w.-]+$/.test(answer.trim()))
        throw new Error("the token function has given something that is not a token");
      return answer.trim();
    });
  asked.catch(() => tokens.delete(source));
  tokens.set(source, asked);
  return asked;
}

/** One call of follow(). */
class Follower {
  /**
   * @param {string} name
   * @param {LiveOptions} options
   */
  constructor(name, options) {
    this.name = name;
    this.options = options;
    /** That of the last whole diff. */
    this.resumeToken = "";
    /** @type {any[]} */
    this.rows = [];
    /** @type {LiveState} */
    this.state = "connecting";
    /** @type {string | null} */
    this.snapshot = null;
    /** @type {{xid: bigint, resolve: () => void, reject: (error: Error) => void}[]} */
    this.waits = [];
  }

  /**
   * @param {LiveState} state
   * @param {LiveError} [error]
   */
  enter(state, error) {
    if (this.state === "closed" || (this.state === state && !error)) return;
    this.state = state;
    // What a caller's function throws is no fault of the connection.
    queueMicrotask(() => this.options.onState && this.options.onState(state, error));
    this.endWaits();
  }

  /**
   * @param {{resume_token: string, events: LiveEvent[]} | null} news
   * @param {string | null} snapshot
   */
  take(news, snapshot) {
    this.snapshot = snapshot;
    this.enter("open");
    if (news) {
      const rows = (this.rows = news.events.reduce(apply, [...this.rows]));
      this.resumeToken = news.resume_token;
      const { onChange } = this.options;
      queueMicrotask(() => this.state !== "closed" && onChange && onChange(rows, news.events));
    }
    this.endWaits();
  }

  endWaits() {
    for (const wait of this.waits.splice(0))
      if (sees(this.snapshot, wait.xid)) wait.resolve();
      else if (this.state === "closed") wait.reject(new Error("the live query has been closed"));
      else this.waits.push(wait);
  }
}

class Subscription {
  /**
   * @param {Connection} connection
   * @param {LiveOptions} options
   */
  constructor(connection, { group }) {
    this.connection = connection;
    this.group = group;
    /** @type {Follower[]} */
    this.followers = [];
    /** Each attempt has a new one, so that no answer to an earlier one is applied. */
    this.id = 0;
    /** @type {Promise<string> | undefined} */
    this.usedToken = undefined;
    /** @type {ReturnType<typeof setTimeout> | undefined} */
    this.timer = undefined;
    this.delay = FIRST_DELAY_MILLISECONDS;
    this.pollDelay = 0;
  }

  get token() {
    return this.followers[0].options.token;
  }

  /**
   * Ends it at the server, and after the delay makes it again for the followers that it has then.
   * @param {number} delay
   */
  restart(delay) {
    clearTimeout(this.timer);
    this.connection.end(this.id);
    this.id = 0;
    this.followers = this.followers.filter((follower) => follower.state !== "closed");
    if (this.followers.length > 0) this.timer = setTimeout(() => this.start(), delay);
    else this.connection.forget(this);
  }

  async start() {
    const id = (this.id = this.connection.add(this));
    try {
      const token = await (this.usedToken = tokenOf(this.token));
      const queries = this.followers.map(({ name, options: { parameters }, resumeToken }) => ({
        name,
        parameters,
        resume_token: resumeToken || undefined,
      }));
      if (id === this.id) this.connection.send({ type: "subscribe", id, token, queries });
    } catch (cause) {
      if (id === this.id) this.fail(failure(cause));
    }
  }

  /**
   * It changes the rows of all its followers before any of them is told.
   * @param {{snapshot: string | null, results?: any[]}} message
   */
  take({ snapshot, results = [] }) {
    this.delay = FIRST_DELAY_MILLISECONDS;
    this.followers.forEach((follower, index) => follower.take(results[index], snapshot));
    this.pollIfAwaited();
  }

  /** A write that has changed no row brings no message by itself. */
  pollIfAwaited() {
    if (this.id === 0) return;
    clearTimeout(this.timer);
    if (this.followers.every(({ waits }) => waits.length === 0)) return;
    const poll = () => {
      this.connection.send({ type: "poll", id: this.id });
      this.pollDelay = Math.min(2 * this.pollDelay + 5, 1000);
      this.pollIfAwaited();
    };
    this.timer = setTimeout(poll, this.pollDelay);
  }

  /** @param {LiveError & {is_transient?: boolean, query?: number}} error */
  fail(error) {
    const { status, sqlstate, is_transient: isTransient, query = 0 } = error;
    const isRenewable = status === 401 && typeof this.token === "function";
    if (isRenewable && tokens.get(/** @type {Function} */ (this.token)) === this.usedToken)
      tokens.delete(/** @type {Function} */ (this.token));
    // Its key was retired, or the new token has another scope.
    if (sqlstate === "TK060") this.followers.forEach((follower) => (follower.resumeToken = ""));
    const isFinal = !isTransient && !isRenewable && sqlstate !== "TK060" && [400, 401, 403, 404].includes(status);
    this.followers.forEach((follower, index) =>
      follower.enter(isFinal && (status === 401 || index === query) ? "closed" : "reconnecting", error),
    );
    // At random, so that the clients of a server which has restarted do not all come back at once.
    this.restart(this.delay * (1 + Math.random()));
    this.delay = Math.min(2 * this.delay, LONGEST_DELAY_MILLISECONDS);
  }
}

/**
 * By address.
 * @type {Map<string, Connection>}
 */
const connections = new Map();

/** It has a socket only while it has something to send or to hear. */
class Connection {
  /** @param {string} address */
  constructor(address) {
    this.address = address;
    /** @type {Set<Subscription>} */
    this.subscriptions = new Set();
    /** @type {Map<number, Subscription>} */
    this.started = new Map();
    this.lastId = 0;
    /** @type {WebSocket | undefined} */
    this.socket = undefined;
    /** @type {string[]} */
    this.unsent = [];
    /** @type {ReturnType<typeof setTimeout> | undefined} */
    this.watchdog = undefined;
  }

  /** @param {LiveOptions} options */
  subscriptionFor(options) {
    const { group, token } = options;
    const found = [...this.subscriptions].find((each) => group !== undefined && each.group === group);
    const subscription = found || new Subscription(this, options);
    if (found && typeof token === "string" && found.token !== token)
      throw new Error(`the live queries of group "${group}" need one token`);
    this.subscriptions.add(subscription);
    return subscription;
  }

  /** @param {Subscription} subscription */
  add(subscription) {
    this.started.set(++this.lastId, subscription);
    return this.lastId;
  }

  /** @param {number} id */
  end(id) {
    if (this.started.delete(id) && this.socket) this.send({ type: "unsubscribe", id });
  }

  /** @param {Subscription} subscription */
  forget(subscription) {
    this.subscriptions.delete(subscription);
    // A page that replaces its only query keeps the socket.
    setTimeout(() => this.subscriptions.size === 0 && this.close("it is not needed"));
  }

  /** @param {object} message */
  send(message) {
    const socket = this.socket || this.open();
    if (socket.readyState === socket.OPEN) socket.send(JSON.stringify(message));
    else this.unsent.push(JSON.stringify(message));
  }

  open() {
    const socket = (this.socket = new WebSocket(this.address));
    const watch = () => {
      clearTimeout(this.watchdog);
      this.watchdog = setTimeout(() => this.close("the server has not answered"), SILENCE_MILLISECONDS);
    };
    watch();
    socket.onopen = () => this.unsent.splice(0).forEach((message) => socket.send(message));
    socket.onerror = () => {};
    socket.onclose = ({ reason }) => this.close(reason || "the connection has failed, or its origin is not listed");
    socket.onmessage = ({ data }) => {
      watch();
      const message = parse(data);
      const subscription = this.started.get(message.id);
      if (subscription && message.error) subscription.fail({ ...message.error, status: message.status });
      else if (subscription) subscription.take(message);
    };
    return socket;
  }

  /** @param {string} reason */
  close(reason) {
    const { socket } = this;
    this.socket = undefined;
    this.unsent = [];
    clearTimeout(this.watchdog);
    if (socket) Object.assign(socket, { onopen: null, onclose: null, onmessage: null }).close();
    for (const subscription of [...this.started.values()]) subscription.fail(failure(reason));
  }
}

/** @type {import("./trickle-live.js").follow} */
export function follow(url, options) {
  const address = new URL(url, globalThis.location && location.href);
  const [, root, name] = address.pathname.match(/^(.*?\/live)\/([^/]+)$/) || [];
  if (!name) throw new Error("the URL of a live query ends in /live/NAME");
  const inUrl = address.searchParams.get("parameters");
  const follower = new Follower(decodeURIComponent(name), { parameters: inUrl ? parse(inUrl) : undefined, ...options });
  address.searchParams.delete("parameters");
  const server = `${address.protocol.replace("http", "ws")}//${address.host}${root}${address.search}`;
  const connection = connections.get(server) || new Connection(server);
  connections.set(server, connection);
  const subscription = connection.subscriptionFor(options);
  subscription.followers.push(follower);
  // Another user may have signed in since it was last asked.
  if (typeof subscription.token === "function") tokens.delete(subscription.token);
  const fault = faultIn(follower.options.parameters);
  if (fault) follower.enter("closed", fault);
  subscription.restart(0);
  return {
    get rows() {
      return follower.rows;
    },
    get state() {
      return follower.state;
    },
    shows: (xid) => sees(follower.snapshot, BigInt(xid)),
    waitFor: (xid) =>
      new Promise((resolve, reject) => {
        follower.waits.push({ xid: BigInt(xid), resolve, reject });
        follower.endWaits();
        subscription.pollDelay = 0;
        subscription.pollIfAwaited();
      }),
    close() {
      if (follower.state === "closed") return;
      follower.enter("closed");
      subscription.restart(0);
    },
  };
}
