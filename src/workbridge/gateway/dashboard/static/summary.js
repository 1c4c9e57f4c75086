// The four counts at the top of the page. Each is a button that leads to what it counts.

import { createElement } from "./dom.js";
import { formatCount, getColourClass } from "./operation.js";

const sumBy = (items, getValue) => items.reduce((sum, item) => sum + getValue(item), 0);

function buildTile(name, colourClass, count, label, note) {
  return createElement(
    `button.card.tile${count ? `.${colourClass}` : ""}`,
    { name },
    createElement("strong", null, String(count)),
    createElement("span", null, label),
    createElement("span.muted", null, note),
  );
}

/** `approvalCount` is null if this tab cannot list approval requests. */
export function buildSummaryTiles({ workers, recent }, approvalCount) {
  const workspaces = workers.flatMap((worker) => worker.workspaces);
  const runningCount = sumBy(workspaces, ({ running }) => running);
  const queuedCount = sumBy(workspaces, ({ queued }) => queued);
  const disconnectedCount = workers.filter(({ connected }) => !connected).length;
  const unsuccessfulCount = recent.filter((entry) => getColourClass(entry) === "bad").length;
  const changedCount = recent.filter(({ changes }) => changes).length;
  const attentionNote = [
    approvalCount && formatCount(approvalCount, "approval request"),
    disconnectedCount && formatCount(disconnectedCount, "disconnected worker"),
  ].filter(Boolean);
  const recentNote = `of the last ${recent.length}`;
  return [
    buildTile("unfinished", "running", runningCount, "running", `${queuedCount} queued`),
    buildTile(
      "attention",
      "queued",
      approvalCount + disconnectedCount,
      "waiting for you",
      attentionNote.join(", ") ||
        (approvalCount === null ? "approvals are not shown here" : "no approval requests"),
    ),
    buildTile("unsuccessful", "bad", unsuccessfulCount, "went wrong", recentNote),
    buildTile("changed", "good", changedCount, "made changes", recentNote),
  ];
}
