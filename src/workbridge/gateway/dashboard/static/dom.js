// Views build new elements, and `render` copies only what differs into the page, so that focus,
// text selection and a click in progress survive each update. Strings only ever become text nodes.

export const getElement = (id) => document.getElementById(id);

const isPresent = (value) => value !== undefined && value !== null && value !== false;
const flattenChildren = (children) =>
  children.flat(Infinity).filter((child) => isPresent(child) && child !== "");

/** Example: `createElement("a.row", { href }, "text")`. `data-key` identifies it in a list. */
export function createElement(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (isPresent(value)) setAttribute(element, name, value);
  }
  element.append(...flattenChildren(children));
  return element;
}

function setAttribute(element, name, value) {
  // The content security policy blocks a style attribute, but not the style object.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/** Update the children of `parent` to equal `children`, reusing its existing nodes. */
export function render(parent, ...children) {
  const fragment = document.createDocumentFragment();
  fragment.append(...flattenChildren(children));
  patchChildren(parent, fragment);
}

function indexChildren(parent) {
  let unkeyedCount = 0;
  const getKey = (node) => `${node.nodeName} ${node.dataset?.key ?? unkeyedCount++}`;
  return new Map([...parent.childNodes].map((node) => [getKey(node), node]));
}

function patchChildren(parent, template) {
  const existing = indexChildren(parent);
  const desired = indexChildren(template);
  for (const [key, node] of existing) if (!desired.has(key)) node.remove();
  let next = parent.firstChild;
  for (const [key, desiredNode] of desired) {
    const node = existing.get(key) ?? desiredNode;
    if (node !== desiredNode && !node.isEqualNode(desiredNode)) patchNode(node, desiredNode);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patchNode(node, template) {
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = template.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!template.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of template.attributes) {
    if (node.getAttribute(name) !== value) setAttribute(node, name, value);
  }
  patchChildren(node, template);
}
