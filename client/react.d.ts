import type { LiveError, LiveOptions, LiveResult, LiveState } from "./trickle-live.js";

export interface LiveQuery<Row> {
  /** Empty until the first result, also after the URL or the parameters have changed. */
  rows: readonly Row[];
  state: LiveState;
  /** Why it is not open. */
  error: LiveError | undefined;
  waitFor: LiveResult<Row>["waitFor"];
}

/** Follows the live query at this URL while the component is mounted. With null it follows nothing. */
export function useLiveQuery<Row = Record<string, unknown>>(
  url: string | URL | null,
  options: Pick<LiveOptions<Row>, "token" | "parameters" | "group">,
): LiveQuery<Row>;
