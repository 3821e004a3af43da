/** One event of a live query. */
export interface LiveEvent<Row> {
  sequence: number;
  event: "INITIAL" | "RESET" | "ADD" | "UPDATE" | "REMOVE" | "REORDER";
  key: Partial<Row> | null;
  row_index: number | null;
  /** The whole result for INITIAL and RESET, and else the row. */
  data: Row | Row[];
  is_last: boolean;
}

/** It goes on by itself from every state but "closed". */
export type LiveState = "connecting" | "open" | "reconnecting" | "closed";

export interface LiveError {
  /** Of the HTTP response; 0 if there was none. */
  status: number;
  sqlstate: string | null;
  message: string;
}

export interface LiveOptions<Row> {
  /** The access token. A function is asked again whenever the server refuses its last one. */
  token: string | (() => string | Promise<string>);
  /** Unless the token's scope has them. */
  parameters?: unknown[];
  /** Called after each whole diff, with a new array. Rows that have not changed are the same objects. */
  onChange?: (rows: readonly Row[], events: readonly LiveEvent<Row>[]) => void;
  onState?: (state: LiveState, error?: LiveError) => void;
}

export interface LiveResult<Row> {
  /** Always the query's result at one moment; empty before the first. */
  readonly rows: readonly Row[];
  readonly state: LiveState;
  close(): void;
}

/** Keeps an array in step with the live query at this URL, such as "https://db.example/live/my_tickets". */
export function follow<Row = Record<string, unknown>>(url: string | URL, options: LiveOptions<Row>): LiveResult<Row>;
