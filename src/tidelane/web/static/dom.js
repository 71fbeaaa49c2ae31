// Pages describe themselves with h(), and patch() brings the document in line. Elements are kept, so
// focus, selection and scrolling survive a refresh. Strings only ever become text nodes, which is
// why no name or log line can become markup.

const SVG_TAGS = new Set(["svg", "path"]);
const shown = new WeakMap();

/** `h("a.name", { href }, "text")`. A `key` tells elements apart that must not be reused. */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  if (props?.constructor !== Object || props.tag) return h(selector, {}, props, ...children);
  const names = [...classes, props.class].filter(Boolean).join(" ");
  return { tag, props: { ...props, class: names || null }, children: flatten(children) };
}

export function patch(parent, ...described) {
  patchChildren(parent, flatten(described));
}

// What is absent keeps its place as empty text, so that its siblings are not rebuilt when it comes.
function flatten(children) {
  return children.flat(Infinity).map((child) => (child?.tag ? child : text(child)));
}

function text(value) {
  return value == null || value === false ? "" : String(value);
}

function patchChildren(parent, children) {
  const present = [...parent.childNodes];
  children.forEach((child, index) => {
    const reusable = present[index] && fits(present[index], child);
    const node = reusable ? present[index] : create(child);
    if (child.tag) update(node, child);
    else if (node.data !== child) node.data = child;
    if (!present[index]) parent.append(node);
    else if (!reusable) present[index].replaceWith(node);
  });
  for (const surplus of present.slice(children.length)) surplus.remove();
}

function fits(node, child) {
  if (!child.tag) return node.nodeType === Node.TEXT_NODE;
  return node.localName === child.tag && shown.get(node).key === child.props.key;
}

function create(child) {
  if (!child.tag) return document.createTextNode(child);
  if (SVG_TAGS.has(child.tag)) return document.createElementNS("http://www.w3.org/2000/svg", child.tag);
  return document.createElement(child.tag);
}

/** `mount` is called once with a new element, whose children are then its own business. */
function update(element, { props, children }) {
  const before = shown.get(element);
  shown.set(element, props);
  for (const name in { ...before, ...props }) {
    const value = props[name];
    if (value === before?.[name] || name === "key" || name === "mount") continue;
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") element.style.cssText = value ?? "";
    else if (name === "value") setValue(element, value);
    else if (value == null || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
  if (!props.mount) patchChildren(element, children);
  else if (!before) props.mount(element);
}

function setValue(input, value) {
  if (input !== document.activeElement) input.value = value ?? "";
}
