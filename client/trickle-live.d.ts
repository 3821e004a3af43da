/** One event of a live query. */
export interface LiveEvent<Row> {
  sequence: number;
  event: "INITIAL" | "RESET" | "ADD" | "UPDATE" | "REMOVE" | "REORDER";
  key: Partial<Row> | null;
  row_index: number | null;
  /** The whole result for INITIAL and RESET, and else the row. */
  data: Row | Row[];
  is_last: boolean;
  /** On the last event of a diff: a pg_snapshot at which the rows are the query's result. */
  snapshot: string | null;
}

/** It goes on by itself from every state but "closed". */
export type LiveState = "connecting" | "open" | "reconnecting" | "closed";

export interface LiveError {
  /** As in HTTP; 0 if the server has not answered. */
  status: number;
  sqlstate: string | null;
  message: string;
}

export interface LiveOptions<Row> {
  /** An access token or a JWT. A function is asked for each new query, and whenever the server refuses its last one. */
  token: string | (() => string | Promise<string>);
  /** Unless the token's scope has them. */
  parameters?: unknown[];
  /**
   * The queries with the same group change together, and are always results of one snapshot. They all use the token of
   * the first that is not closed.
   */
  group?: string;
  /** Called whenever the rows have changed, with a new array. Rows that have not changed are the same objects. */
  onChange?: (rows: readonly Row[], events: readonly LiveEvent<Row>[]) => void;
  onState?: (state: LiveState, error?: LiveError) => void;
}

export interface LiveResult<Row> {
  /** Always the query's result at one moment; empty before the first. */
  readonly rows: readonly Row[];
  readonly state: LiveState;
  /** Whether the rows show what this transaction has written. Its id is from pg_current_xact_id(). */
  shows(xid: string | number | bigint): boolean;
  /** Resolves once they do, also if it has changed none of them. Rejects if the query is closed first. */
  waitFor(xid: string | number | bigint): Promise<void>;
  close(): void;
}

/**
 * Keeps an array in step with the live query at this URL, such as "https://db.example/live/my_tickets". All the queries
 * of one server share a connection.
 */
export function follow<Row = Record<string, unknown>>(url: string | URL, options: LiveOptions<Row>): LiveResult<Row>;
