// Shortcuts. Everything that they do can also be reached with Tab and Enter.

import { getElement } from "./dom.js";

const isDialogOpen = () => Boolean(document.querySelector("dialog[open]"));

function moveFocus(step) {
  const rows = [...document.querySelectorAll("main a.row")];
  const focusedIndex = rows.indexOf(document.activeElement);
  const startIndex = focusedIndex >= 0 ? focusedIndex : rows.findIndex((row) => row.ariaCurrent);
  rows[Math.max(0, Math.min(rows.length - 1, startIndex + step))]?.focus();
}

export function listenForKeys({ cancelFocusedOperation, closePanel }) {
  const actions = {
    j: () => moveFocus(1),
    k: () => moveFocus(-1),
    c: cancelFocusedOperation,
    "/": () => getElement("filters").elements.search.focus(),
    Escape: closePanel,
  };
  document.addEventListener("keydown", (event) => {
    const { key, target, ctrlKey, metaKey, altKey } = event;
    if (ctrlKey || metaKey || altKey || getElement("board").hidden || isDialogOpen())
      return;
    if (target.matches("input, select")) {
      if (key === "Escape") target.blur();
    } else if (Object.hasOwn(actions, key)) {
      event.preventDefault();
      actions[key]();
    }
  });
}
