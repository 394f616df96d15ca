// Making elements. Text only ever enters as text nodes, so a name cannot become markup.

const byId = id => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children.filter(Boolean));
  return node;
}

const element = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svgElement = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const colourDot = name => element("span", {class: "dot", style: `--colour: ${classColour(name)}`});

// Gives the parent a child for each item, and returns the children. A child stays as long as its
// item is the same, and with it its focus and its decoded images.
function renderChildren(parent, items, makeChild) {
  const keys = items.map(item => JSON.stringify(item));
  const wanted = new Set(keys);
  for (const child of [...parent.children]) if (!wanted.has(child.itemKey)) child.remove();
  const existing = new Map([...parent.children].map(child => [child.itemKey, child]));
  let next = parent.firstElementChild;
  return keys.map((key, index) => {
    const child = existing.get(key) ?? Object.assign(makeChild(items[index]), {itemKey: key});
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
    return child;
  });
}

// Returns the square around a crop's box. One that has no thumbnail is cut from its image.
function thumbnail(id, hasOutline) {
  const {image, box: [x1, y1, x2, y2], thumbnail: jpeg} = crop(id);
  const side = data.context * Math.max(x2 - x1, y2 - y1);
  const percent = length => `${(100 * length) / side}%`;
  const img = element("img", {alt: "", loading: "lazy"});
  if (jpeg && !state.edits[id]?.box) {
    img.src = `data:image/jpeg;base64,${jpeg}`;
  } else {
    const {preview, width, height} = data.images[image];
    img.src = preview;
    Object.assign(img.style, {
      left: percent((side - x1 - x2) / 2),
      top: percent((side - y1 - y2) / 2),
      width: percent(width),
      height: percent(height),
    });
  }
  const style = `width: ${percent(x2 - x1)}; height: ${percent(y2 - y1)}`;
  const outline = hasOutline && element("span", {class: "outline", style});
  return element("span", {class: "thumbnail", "data-id": id}, img, outline);
}

// Returns what a crop is: its name, or else what the detector took it for.
function cropLabel(id) {
  const {name, rejected, known, score} = crop(id);
  if (name || rejected) return name ?? "rejected";
  return isDrawn(id) ? "no name" : `${known ?? "unknown"} ${score.toFixed(2)}`;
}

// Follows a pointer from its press to its release. A press that hardly moves is no drag.
function followDrag(press, onMove, onEnd) {
  const controller = new AbortController();
  const listen = (type, listener) => addEventListener(type, listener, {signal: controller.signal});
  let isDrag = false;
  listen("pointermove", event => {
    if (event.pointerId !== press.pointerId) return;
    isDrag ||= Math.hypot(event.clientX - press.clientX, event.clientY - press.clientY) > 5;
    if (isDrag) onMove(event);
  });
  for (const type of ["pointerup", "pointercancel"]) {
    listen(type, () => {
      controller.abort();
      onEnd(isDrag);
    });
  }
}
