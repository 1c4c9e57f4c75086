// A bar for each operation: hatched while it waited, solid while it ran.

import { createElement } from "./dom.js";
import {
  buildOperationLink,
  buildSummary,
  clock,
  formatDuration,
  formatTimestamp,
  formatWorkdir,
  getColourClass,
  getTiming,
} from "./operation.js";

const LATEST_ROWS = 10;
const MAX_TICKS = 5;
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400];

/** Show the last `seconds` or, for 0, the time range of the latest operations. */
export function buildTimeline(overview, seconds, selectedId) {
  const now = clock.now();
  const { unfinished, recent, hasOlder } = overview;
  const finished = seconds
    ? recent.filter((operation) => getTiming(operation).finishedAt > now - seconds * 1000)
    : recent
        .toSorted((left, right) => getTiming(right).finishedAt - getTiming(left).finishedAt)
        .slice(0, Math.max(3, LATEST_ROWS - unfinished.length));
  const operations = [...unfinished, ...finished].sort((left, right) =>
    left.operationId < right.operationId ? -1 : 1,
  );
  if (!operations.length)
    return createElement(
      "p.empty",
      null,
      seconds ? "Nothing ran in this time." : "Nothing has run yet.",
    );

  const [start, end] = seconds ? [now - seconds * 1000, now] : getTimeRange(operations);
  const toPercent = (timestamp) => Math.max(0, ((timestamp - start) / (end - start)) * 100);
  return [
    seconds > 0 &&
      hasOlder &&
      createElement(
        "p.timeline-note.muted",
        null,
        `Limited to the last ${recent.length} finished operations. History lists all.`,
      ),
    createElement(
      "div.timeline-row.axis",
      { "aria-hidden": "true" },
      createElement("span.track", null, buildTicks(start, end, toPercent)),
    ),
    operations.map((operation) => buildTimelineRow(operation, toPercent, selectedId)),
  ];
}

function getTimeRange(operations) {
  // A long-running detached operation would make all other bars too narrow.
  const attached = operations.filter(({ detached }) => !detached);
  const times = (attached.length ? attached : operations).map(getTiming);
  const end = Math.max(...operations.map((operation) => getTiming(operation).finishedAt));
  return [Math.min(end - 1000, ...times.map(({ createdAt }) => createdAt)), end];
}

function buildTicks(start, end, toPercent) {
  const stepSeconds = TICK_SECONDS.find((seconds) => (end - start) / (seconds * 1000) <= MAX_TICKS);
  const step = (stepSeconds ?? TICK_SECONDS.at(-1)) * 1000;
  const ticks = [];
  for (let timestamp = Math.ceil(start / step) * step; timestamp <= end; timestamp += step) {
    ticks.push(
      createElement(
        "span.tick",
        { style: `left: ${toPercent(timestamp)}%` },
        formatTimestamp(timestamp),
      ),
    );
  }
  return ticks;
}

function buildTimelineRow(operation, toPercent, selectedId) {
  const { createdAt, startedAt, finishedAt, queuedMs, runningMs } = getTiming(operation);
  const buildBar = (className, from, to) =>
    createElement(`i.bar.${className}`, {
      style: `left: ${toPercent(from)}%; width: ${toPercent(to) - toPercent(from)}%`,
    });
  const label =
    `waited ${formatDuration(queuedMs)}` +
    (operation.startedAt ? `, ran ${formatDuration(runningMs)}` : "");
  return buildOperationLink(
    "row.timeline-row",
    operation,
    selectedId,
    createElement("span.workdir", null, formatWorkdir(operation)),
    buildSummary(operation),
    createElement(
      "span.track",
      { role: "img", "aria-label": label, title: label },
      (!operation.startedAt || toPercent(startedAt) - toPercent(createdAt) > 0.3) &&
        buildBar("waited", createdAt, startedAt),
      (operation.startedAt || operation.finishedAt) &&
        buildBar(getColourClass(operation), startedAt, finishedAt),
    ),
  );
}
