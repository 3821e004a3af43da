// A live query as a React hook. react.d.ts describes it.
import { useCallback, useEffect, useRef, useState } from "react";

import { follow } from "./trickle-live.js";

/** @type {Omit<import("./react.js").LiveQuery<any>, "waitFor">} */
const BEFORE_FIRST_RESULT = { rows: [], state: "connecting", error: undefined };

/** @type {import("./react.js").useLiveQuery} */
export function useLiveQuery(url, { token, parameters, group }) {
  // A function that is written in place is a new one in each render, and no reason to subscribe again.
  const key = JSON.stringify([url, typeof token === "string" && token, parameters, group]);
  const latestToken = useRef(token);
  const result = useRef(/** @type {import("./trickle-live.js").LiveResult<any> | undefined} */ (undefined));
  const [shown, setShown] = useState({ key, ...BEFORE_FIRST_RESULT });

  useEffect(() => {
    latestToken.current = token;
  });
  useEffect(() => {
    // If the former key comes back, it may be for another user.
    setShown((old) => (old.key === key ? old : { key, ...BEFORE_FIRST_RESULT }));
    if (!url) return undefined;
    let isCurrent = true;
    /** @param {object} news */
    const show = (news) =>
      isCurrent && setShown((old) => ({ ...(old.key === key ? old : BEFORE_FIRST_RESULT), ...news, key }));
    const own = follow(url, {
      token: typeof token === "string" ? token : () => /** @type {() => string} */ (latestToken.current)(),
      parameters,
      group,
      onChange: (rows) => show({ rows }),
      onState: (state, error) => show({ state, error }),
    });
    result.current = own;
    return () => {
      isCurrent = false;
      own.close();
    };
  }, [key]);

  /** @type {import("./react.js").LiveQuery<any>["waitFor"]} */
  const waitFor = useCallback(
    (xid) => (result.current ? result.current.waitFor(xid) : Promise.reject(new Error("there is no live query"))),
    [],
  );
  // The rows of other parameters are never shown as those of these.
  const { rows, state, error } = shown.key === key ? shown : BEFORE_FIRST_RESULT;
  return { rows, state, error, waitFor };
}
