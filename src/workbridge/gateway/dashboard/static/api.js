// Calls to the gateway. The token travels in a header and never in a cookie, so no other site can
// make the browser act with it.

import { getPollTiming } from "./polling.js";

const TOKEN_KEY = `workbridge token ${location.pathname}`;
const MAX_RETRY_DELAY_MS = 3000;

// Detects a half-open connection, such as after a laptop was suspended. It exceeds a long-poll.
const REQUEST_TIMEOUT_MS = 45_000;

const createSessionValue = (key) => ({
  get: () => sessionStorage.getItem(key),
  set: (value) => sessionStorage.setItem(key, value),
  clear: () => sessionStorage.removeItem(key),
});

export const token = createSessionValue(TOKEN_KEY);
export const approvalSecret = createSessionValue(`workbridge approval ${location.pathname}`);
export const savedFilters = createSessionValue(`workbridge filters ${location.pathname}`);
export const savedView = createSessionValue(`workbridge view ${location.pathname}`);

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** An error response that a retry would not change. */
export class RequestRejectedError extends Error {}

/** Send one request to the API, and return its response if that is successful. */
export async function sendRequest(path, { query = {}, method = "GET", body, signal } = {}) {
  const parameters = Object.entries(query).filter(([, value]) => value);
  const response = await fetch(`v1/${path}?${new URLSearchParams(parameters)}`, {
    method,
    signal,
    body: body && JSON.stringify(body),
    cache: "no-store",
    headers: {
      Authorization: `Bearer ${token.get()}`,
      "Content-Type": "application/json",
      ...(path.startsWith("dashboard/approvals") && {
        "X-Workbridge-Approval-Secret": approvalSecret.get(),
      }),
    },
  }).catch((cause) => {
    throw new Error("The gateway cannot be reached.", { cause });
  });
  if (response.ok) return response;
  // A proxy's own error page is not JSON.
  const { code, error } = await response.json().catch(() => ({}));
  const isTransient = !code || response.status >= 500 || response.status === 429;
  const ErrorType = isTransient ? Error : RequestRejectedError;
  throw new ErrorType(error ?? `The gateway responded with status ${response.status}.`);
}

/** Resolve once the tab is visible: a browser has few connections, and hidden tabs need none. */
function waitUntilVisible() {
  return new Promise((resolve) => {
    if (document.hidden) document.addEventListener("visibilitychange", resolve, { once: true });
    else resolve();
  });
}

/**
 * GET a JSON document. Retries after calling `onRetry`, until rejected or `signal` aborts.
 * With `waitForChange`, the request is a long-poll or a delayed one, as `polling.js` decides.
 */
export async function fetchJson(path, query, signal, { waitForChange, onRetry } = {}) {
  for (let retryDelayMs = 200; ; retryDelayMs = Math.min(retryDelayMs * 2, MAX_RETRY_DELAY_MS)) {
    const { delayMs, waitMs, permitSignal } = waitForChange ? getPollTiming() : {};
    if (delayMs) await sleep(delayMs);
    await waitUntilVisible();
    try {
      const signals = [signal, AbortSignal.timeout(REQUEST_TIMEOUT_MS), permitSignal];
      const options = {
        query: { ...query, waitMs },
        signal: AbortSignal.any(signals.filter(Boolean)),
      };
      const body = await (await sendRequest(path, options)).json();
      signal.throwIfAborted();
      return body;
    } catch (error) {
      signal.throwIfAborted();
      if (error instanceof RequestRejectedError) throw error;
      if (permitSignal?.aborted) continue;
      onRetry?.();
      // The retry must not long-poll, so that the page shows the reconnection at once.
      waitForChange = false;
      await sleep(retryDelayMs);
    }
  }
}

/** Runs one asynchronous function at a time: `start` aborts the previous one. */
export class BackgroundTask {
  #controller;

  start(run, onRejected) {
    this.stop();
    const { signal } = (this.#controller = new AbortController());
    return run(signal).catch((error) => {
      if (signal.aborted) return;
      if (!(error instanceof RequestRejectedError)) throw error;
      onRejected(error.message);
    });
  }

  stop() {
    this.#controller?.abort();
  }
}
