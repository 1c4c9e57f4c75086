// The local worker's approval requests. They need a second secret, which only the link from
// `workbridge dashboard` has. While this polls, a refused connection waits for a decision.

import { BackgroundTask, approvalSecret, fetchJson, sendRequest, sleep } from "./api.js";
import { createElement, getElement, render } from "./dom.js";
import { escapeControlCharacters } from "./operation.js";

const POLL_INTERVAL_MS = 1000;
// A button ignores clicks for this long after its row moved, so that an agent cannot redirect a
// click by causing a new request.
const SETTLE_MS = 700;
const KIND_LABELS = {
  host: "Connect to",
  address: "Private address",
  port: "Local port",
  masked_file: "Read masked file",
  quarantined_change: "Change",
};
const DIFF_CLASSES = { "+": ".added", "-": ".removed" };

const escapeLine = (text) => escapeControlCharacters(text).replaceAll("\n", "\\n");

export class ApprovalPanel {
  #task = new BackgroundTask();
  #listing = null;
  #errorMessage = "";
  #positions = new Map();
  #redraw;

  constructor(redraw) {
    this.#redraw = redraw;
    getElement("approvals").addEventListener("click", ({ target }) => {
      if (target.dataset.decision) this.#decide(target.dataset);
    });
  }

  /** The number of pending requests, or null if this tab cannot list them. */
  get requestCount() {
    return approvalSecret.get() ? (this.#listing?.requests.length ?? 0) : null;
  }

  start() {
    this.stop();
    if (!approvalSecret.get()) return;
    this.#task.start(
      async (signal) => {
        for (;;) {
          this.#listing = await fetchJson("dashboard/approvals", {}, signal);
          this.#render();
          await sleep(POLL_INTERVAL_MS);
        }
      },
      (message) => {
        approvalSecret.clear();
        this.#listing = null;
        this.#errorMessage = message;
        this.#render();
      },
    );
  }

  stop() {
    this.#task.stop();
    this.#listing = null;
    this.#errorMessage = "";
    this.#render();
  }

  async #decide({ id, decision, once }) {
    try {
      await sendRequest(`dashboard/approvals/${id}`, { method: "POST", query: { decision, once } });
      this.start();
    } catch (error) {
      this.#errorMessage = error.message;
      this.#render();
    }
  }

  #render() {
    const requests = this.#listing?.requests ?? [];
    const evictedCount = this.#listing?.evicted;
    const now = performance.now();
    this.#positions = new Map(
      requests.map(({ id }, index) => {
        const previous = this.#positions.get(id);
        return [id, previous?.index === index ? previous : { index, since: now }];
      }),
    );
    getElement("approvals-section").hidden = !requests.length && !this.#errorMessage;
    render(
      getElement("approvals"),
      requests.map((request) =>
        buildRow(request, now - this.#positions.get(request.id).since < SETTLE_MS),
      ),
      evictedCount > 0 &&
        createElement("p.muted", null, `Newer requests have displaced ${evictedCount} others.`),
      this.#errorMessage &&
        createElement("p.error-message", { role: "alert" }, escapeLine(this.#errorMessage)),
    );
    this.#redraw();
  }
}

function buildRow(request, isDisabled) {
  const buildButton = (selector, label, decision, once) =>
    createElement(
      selector,
      {
        "data-id": request.id,
        "data-decision": decision,
        "data-once": once,
        disabled: isDisabled && "",
        title: once && "Until the worker stops",
      },
      label,
    );
  return createElement(
    "div.approval",
    { "data-key": request.id },
    createElement("strong", null, request.workspaceId),
    createElement("span.muted", null, KIND_LABELS[request.kind]),
    createElement("code", null, escapeLine(request.target)),
    request.count > 1 && createElement("span.muted", null, `${request.count} times`),
    request.waiting && createElement("span.status.queued", null, "waiting"),
    createElement(
      "div.decisions",
      null,
      buildButton("button.primary", "Allow", "allow"),
      request.kind !== "quarantined_change" && buildButton("button", "Allow once", "allow", "true"),
      buildButton("button.danger", "Deny", "deny"),
    ),
    request.diff && buildDiff(request.diff),
  );
}

function buildDiff(diff) {
  const buildLine = (line) =>
    createElement(`span${DIFF_CLASSES[line[0]] ?? ""}`, null, `${escapeLine(line)}\n`);
  return createElement("pre", null, diff.replace(/\n$/, "").split("\n").map(buildLine));
}
