// Shows a command's output. Bold and the sixteen colours become classes, a carriage return starts
// its line again, and every other control sequence is dropped. The rest is text.

import { createElement } from "./dom.js";

const MAX_LINES = 2000;
const MAX_CHARACTERS = 500_000;
// A longer line is split, so that its start can be trimmed like any old line.
const MAX_LINE_CHARACTERS = 20_000;

// In order: a CSI sequence, a string such as a title or a link, another escape, a lone control.
const CONTROL_SEQUENCE =
  /(\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b[ -/]*[0-~]|[\0-\x08\n-\x1f\x7f])/;
const INCOMPLETE_SEQUENCE = /\x1b(?:\[[0-?]{0,64}|[\]PX^_][^\x07\x1b\n]{0,2048}\x1b?|[ -/]?)$/;
const SGR_SEQUENCE = /^\x1b\[([\d;:]*)m$/;

/** Return `style` after the SGR sequence with `parameters`. */
function applySgr(style, parameters) {
  const codes = parameters.split(";").map((code) => parseInt(code || "0"));
  let { colour, weight } = style;
  while (codes.length) {
    const code = codes.shift();
    if (code === 0) colour = weight = undefined;
    else if (code === 1 || code === 2) weight = code === 1 ? "bold" : "dim";
    else if (code === 22) weight = undefined;
    else if (code === 39) colour = undefined;
    else if (code >= 30 && code <= 37) colour = code - 30;
    else if (code >= 90 && code <= 97) colour = code - 90;
    else if (code === 38 || code === 48 || code === 58) {
      // The next numbers are an index or red, green and blue, and not codes of their own.
      const [mode, index] = codes.splice(0, { 5: 2, 2: 4 }[codes[0]] ?? 0);
      if (code === 38) colour = mode === 5 && index < 16 ? index % 8 : undefined;
    }
  }
  return { colour, weight };
}

/** Return the end of `passages` that has at most `MAX_LINES` lines, and whether it is shorter. */
function takeLastLines(passages) {
  let lineCount = 0;
  for (let index = passages.length - 1; index >= 0; index--) {
    const { stream, text } = passages[index];
    for (let offset = text.length - 1; offset >= 0; offset--) {
      if (text[offset] === "\n" && ++lineCount >= MAX_LINES)
        return [[{ stream, text: text.slice(offset + 1) }, ...passages.slice(index + 1)], true];
    }
  }
  return [passages, false];
}

export class Terminal {
  #element;
  #lines;
  #streams;
  #afterCarriageReturn;

  constructor(element) {
    this.#element = element;
    this.clear();
  }

  clear() {
    this.#element.replaceChildren();
    this.#element.classList.remove("trimmed");
    this.#lines = [];
    this.#streams = {};
    this.#startLine();
  }

  /** Append `passages`, each `{ stream, text }`. If `skipped`, output was lost before them. */
  write(passages, skipped = false) {
    this.keepScrolledToEnd(() => this.#appendPassages(passages, skipped));
  }

  /** Call `update`, which may change the layout. If the end was in view before, it stays so. */
  keepScrolledToEnd(update) {
    const { scrollHeight, scrollTop, clientHeight } = this.#element;
    const isAtBottom = scrollHeight - scrollTop - clientHeight < 24;
    update();
    // Always read, so that the layout's cost is part of this call and the caller can measure it.
    const bottom = this.#element.scrollHeight;
    if (isAtBottom) this.#element.scrollTop = bottom;
  }

  #appendPassages(passages, skipped) {
    const [shownPassages, isTruncated] = takeLastLines(passages);
    if (skipped || isTruncated) {
      this.clear();
      this.#element.classList.add("trimmed");
    }
    for (const { stream, text } of shownPassages) this.#parsePassage(stream, text);
    this.#trimOldLines();
    this.#renderLines();
  }

  #startLine() {
    this.#lines.push({ length: 0, pendingSpans: [], element: null });
    this.#afterCarriageReturn = false;
  }

  #parsePassage(name, passage) {
    const stream = (this.#streams[name] ??= { style: {}, incompleteSequence: "" });
    const text = stream.incompleteSequence + passage;
    stream.incompleteSequence = INCOMPLETE_SEQUENCE.exec(text)?.[0] ?? "";
    text
      .slice(0, text.length - stream.incompleteSequence.length)
      .split(CONTROL_SEQUENCE)
      .forEach((token, index) => {
        if (index % 2 === 0) this.#appendText(token, name, stream.style);
        else if (token === "\n") this.#startLine();
        else if (token === "\r") this.#afterCarriageReturn = true;
        else if (SGR_SEQUENCE.test(token))
          stream.style = applySgr(stream.style, SGR_SEQUENCE.exec(token)[1]);
      });
  }

  #appendText(text, stream, { colour, weight }) {
    if (!text) return;
    if (this.#afterCarriageReturn) this.#lines.pop().element?.remove();
    if (this.#afterCarriageReturn || this.#lines.at(-1).length > MAX_LINE_CHARACTERS)
      this.#startLine();
    const line = this.#lines.at(-1);
    const classes = [stream, weight, colour !== undefined && `ansi-${colour}`].filter(Boolean);
    line.pendingSpans.push([`span.${classes.join(".")}`, text]);
    line.length += text.length;
  }

  #trimOldLines() {
    let [keptCount, characterCount] = [0, 0];
    while (keptCount < Math.min(this.#lines.length, MAX_LINES) && characterCount < MAX_CHARACTERS) {
      characterCount += this.#lines.at(-++keptCount).length;
    }
    const dropped = this.#lines.splice(0, this.#lines.length - keptCount);
    for (const line of dropped) line.element?.remove();
    if (dropped.length) this.#element.classList.add("trimmed");
  }

  #renderLines() {
    for (const line of this.#lines) {
      if (!line.length && line === this.#lines.at(-1)) break;
      line.element ??= this.#element.appendChild(createElement("div"));
      for (const [selector, text] of line.pendingSpans.splice(0))
        line.element.append(createElement(selector, null, text));
    }
  }
}
