// A browser opens at most six HTTP/1.1 connections to a host, for all its windows together. So only
// the window that was used last long-polls, and the others poll at an interval.

const LONG_POLL_MS = 30_000;
const POLL_INTERVAL_MS = 1000;

// Unlike Web Locks, a channel also works outside a secure context.
const channel = new BroadcastChannel("workbridge long-poll");
/** Not aborted while this window may long-poll. */
let permit = null;

function acquirePermit() {
  if (permit && !permit.signal.aborted) return;
  permit = new AbortController();
  channel.postMessage(null);
}

/** Return the timing of the next poll: a delay, the gateway's wait, and a signal that ends it. */
export function getPollTiming() {
  return permit.signal.aborted
    ? { delayMs: POLL_INTERVAL_MS, waitMs: 0 }
    : { delayMs: 0, waitMs: LONG_POLL_MS, permitSignal: permit.signal };
}

channel.addEventListener("message", () => permit.abort());
for (const type of ["focus", "pointerdown", "keydown"]) addEventListener(type, acquirePermit);
acquirePermit();
