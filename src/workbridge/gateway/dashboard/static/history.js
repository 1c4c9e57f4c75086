// The paged list of past operations. The gateway filters them, so a search covers all stored ones.

import { fetchJson, BackgroundTask, savedFilters, sleep } from "./api.js";
import { buildLineCounts } from "./changes.js";
import { getElement, createElement, render } from "./dom.js";
import {
  buildOperationLink,
  buildStatusBadge,
  buildSummary,
  formatCaller,
  formatDuration,
  formatTimestamp,
  formatWorkdir,
  getTiming,
} from "./operation.js";

const PAGE_SIZE = 20;
const MAX_RELOAD_DELAY_MS = 5000;
/** The query parameters for each option of the Result filter. */
const RESULT_QUERIES = {
  finished: { state: "completed,failed,cancelled" },
  unsuccessful: { unsuccessful: "true" },
  changed: { changed: "true" },
  cancelled: { state: "cancelled" },
  unfinished: { state: "queued,running" },
};

const buildOption = (value, label) => createElement("option", { value, "data-key": value }, label);

export class History {
  #filters = getElement("filters");
  #task = new BackgroundTask();
  #isLoading = false;
  #isStale = false;
  /** The cursors of the pages after the first, up to and including the current one. */
  #cursors = [];
  #page = null;
  #redraw;

  constructor(redraw) {
    this.#redraw = redraw;
    this.#filters.addEventListener("submit", (event) => event.preventDefault());
    this.#filters.addEventListener("input", () => this.#applyFilters());
    getElement("history").addEventListener("click", ({ target }) => {
      if (target.name === "older")
        this.#openPage([...new Set([...this.#cursors, this.#page.nextCursor])]);
      if (target.name === "newer") this.#openPage(this.#cursors.slice(0, -1));
    });
  }

  /** The operations on the current page. */
  get operations() {
    return this.#page?.operations ?? [];
  }

  /** Replace the filters with `values`, by field name, and scroll to the list. */
  showFiltered(values) {
    this.#setFilters(values);
    this.#applyFilters();
    getElement("history-section").scrollIntoView();
  }

  #getFilters() {
    return Object.fromEntries(new FormData(this.#filters));
  }

  #setFilters(values) {
    this.#filters.reset();
    for (const [name, value] of Object.entries(values)) {
      const field = this.#filters.elements[name];
      // `refresh` has not added the options yet after a reload.
      if (field.options?.length === 0) field.append(buildOption(value, value));
      field.value = value;
    }
  }

  #applyFilters() {
    savedFilters.set(JSON.stringify(this.#getFilters()));
    if (this.#page) this.#page.nextCursor = null; // it belongs to the previous filters
    this.#openPage([]);
    this.#redraw();
  }

  /** Update the filter options from `overview`, and reload the current page. */
  refresh(overview) {
    const workspaces = overview.workers.flatMap((worker) => worker.workspaces);
    const tools = [
      ...workspaces.flatMap((workspace) => workspace.operations),
      ...overview.recent.map(({ operation }) => operation),
    ];
    this.#setFilterOptions(
      "workspaceId",
      "All workspaces",
      workspaces.map(({ id }) => id),
    );
    this.#setFilterOptions("operation", "All tools", tools);
    if (this.#isLoading) this.#isStale = true;
    else this.#openPage(this.#cursors);
  }

  /** Discard the loaded page, and restore the saved filters. */
  clear() {
    this.#task.stop();
    this.#setFilters(JSON.parse(savedFilters.get()) ?? {});
    [this.#isLoading, this.#cursors, this.#page] = [false, [], null];
  }

  #setFilterOptions(name, allLabel, values) {
    const select = this.#filters.elements[name];
    const choices = [...new Set([...values, select.value])].filter(Boolean).sort();
    render(
      select,
      buildOption("", allLabel),
      choices.map((value) => buildOption(value, value)),
    );
  }

  #openPage(cursors) {
    this.#cursors = cursors;
    this.#isLoading = true;
    this.#task.start(
      (signal) => this.#loadPage(signal),
      (errorMessage) => {
        this.#isLoading = false;
        this.#showPage({ operations: [], errorMessage });
      },
    );
  }

  async #loadPage(signal) {
    const { result, ...filters } = this.#getFilters();
    const cursor = this.#cursors.at(-1);
    const query = { ...filters, ...RESULT_QUERIES[result], cursor, limit: PAGE_SIZE };
    do {
      this.#isStale = false;
      const startTime = performance.now();
      this.#showPage(await fetchJson("workspace-tools/operations", query, signal));
      // A search may read the whole history, so a slow one is repeated less often.
      await sleep(Math.min(10 * (performance.now() - startTime), MAX_RELOAD_DELAY_MS));
      signal.throwIfAborted();
    } while (this.#isStale);
    this.#isLoading = false;
  }

  #showPage(page) {
    this.#page = page;
    this.#redraw();
  }

  buildView(selectedId) {
    if (!this.#page) return null;
    const { operations, nextCursor, errorMessage } = this.#page;
    const headings = ["Result", "Command or path", "Workspace", "User", "Waited", "Ran", "Arrived"];
    const buildPageButton = (name, label, isEnabled) =>
      createElement("button", { name, disabled: !isEnabled && "" }, label);
    return [
      operations.length
        ? createElement(
            "div.record.headings",
            { "aria-hidden": "true" },
            headings.map((text) => createElement("span", null, text)),
          )
        : createElement("p.empty", null, errorMessage ?? "No operation matches."),
      operations.map((operation) => buildHistoryRow(operation, selectedId)),
      (nextCursor || this.#cursors.length > 0) &&
        createElement(
          "nav",
          { "aria-label": "Pages" },
          buildPageButton("newer", "Newer", this.#cursors.length),
          buildPageButton("older", "Older", nextCursor),
        ),
    ];
  }
}

function buildHistoryRow(operation, selectedId) {
  const { createdAt, queuedMs, runningMs } = getTiming(operation);
  return buildOperationLink(
    "row.record",
    operation,
    selectedId,
    buildStatusBadge(operation),
    createElement(
      "span.summary-cell",
      null,
      buildSummary(operation),
      operation.changes?.files > 0 && buildLineCounts(operation.changes),
    ),
    createElement("span.workdir", null, formatWorkdir(operation)),
    createElement("span.workdir", { title: formatCaller(operation) }, formatCaller(operation)),
    createElement("span.time", null, formatDuration(queuedMs)),
    createElement("span.time", null, operation.startedAt ? formatDuration(runningMs) : "–"),
    createElement("span.time", null, formatTimestamp(createdAt)),
  );
}
