// A crop in its image, with the other boxes. `state.viewer` holds:
//   image, active  the image's index, and the id of its chosen box or null
//   ids, position  the list as it was when the viewer opened, and the place in it
//   window         the part of the image that is shown, as x, y, width and height
//   showHidden     whether the boxes below the threshold are drawn

const canvas = byId("canvas");
const COLOURS = {unknown: "#5c9dff", known: "#2fd072", rejected: "#ff5c5c"};
const MAX_ZOOM = 30;
// Each handle's place in the box, as shares of its width and height, and its cursor.
const HANDLES = [
  [0.5, 0, "ns"], [0.5, 1, "ns"], [0, 0.5, "ew"], [1, 0.5, "ew"],
  [0, 0, "nwse"], [1, 1, "nwse"], [1, 0, "nesw"], [0, 1, "nesw"],
];

const viewedImage = () => data.images[state.viewer.image];
const updateViewer = changes => update({viewer: {...state.viewer, ...changes}});

// Returns the window of this zoom around a point, pushed back inside the image.
function windowAround({width, height}, zoom, [x, y], [shareX, shareY] = [0.5, 0.5]) {
  const [w, h] = [width, height].map(side => side / clamp(zoom, 1, MAX_ZOOM));
  return [clamp(x - shareX * w, 0, width - w), clamp(y - shareY * h, 0, height - h), w, h];
}

const centre = ([x1, y1, x2, y2]) => [(x1 + x2) / 2, (y1 + y2) / 2];

function showCrop(ids, position) {
  const {image, box} = crop(ids[position]);
  const {width, height} = data.images[image];
  // A small box is enlarged until it is an eighth of the window.
  const zoom = Math.min(width / (box[2] - box[0]), height / (box[3] - box[1])) / 8;
  const window = windowAround(data.images[image], zoom, centre(box));
  updateViewer({image, active: ids[position], ids, position, window});
}

function openViewer(id) {
  if (id === null) return;
  const ids = listIds(state.list);
  state.cursor = id;
  showCrop(ids, ids.indexOf(id));
  canvas.focus();
}

function closeViewer() {
  const {ids, position} = state.viewer;
  const listed = new Set(listIds(state.list));
  update({viewer: null, cursor: ids.slice(position).find(id => listed.has(id)) ?? null});
  focusMain();
}

function stepCrop(step) {
  const {ids} = state.viewer;
  let position = state.viewer.position + step;
  while (position in ids && !exists(ids[position])) position += step;
  if (position in ids) showCrop(ids, position);
}

function visibleIds() {
  const {image, active, showHidden} = state.viewer;
  return allIds().filter(id => {
    if ((data.crops[id] ?? state.edits[id]).image !== image) return false;
    const {name, rejected, displayed} = crop(id);
    return id === active || showHidden || name || (!rejected && displayed !== false);
  });
}

function stepBox(step) {
  const ids = visibleIds();
  const active = ids.at((ids.indexOf(state.viewer.active) + step) % ids.length);
  if (active === undefined) return;
  const window = windowAround(viewedImage(), currentZoom(), centre(crop(active).box));
  updateViewer({active, window});
}

const currentZoom = () => viewedImage().width / state.viewer.window[2];

function windowBox() {
  const [x, y, width, height] = state.viewer.window;
  return [x, y, x + width, y + height];
}

function zoomBy(factor) {
  const {active} = state.viewer;
  const point = centre(active === null ? windowBox() : crop(active).box);
  updateViewer({window: windowAround(viewedImage(), currentZoom() * factor, point)});
}

// `pixel` is the size of one pixel of the screen, in the image.
function boxShape(id, box, pixel) {
  const {name, rejected, known, displayed} = crop(id);
  const [x1, y1, x2, y2] = box;
  const isActive = id === state.viewer.active;
  const isFaint = rejected || (!name && displayed === false);
  const kind = rejected ? "rejected" : known ? "known" : "unknown";
  const colour = name ? classColour(name) : COLOURS[kind];
  const classes = [isActive && "active", isFaint && "faint"].filter(Boolean).join(" ");
  const labelY = Math.max(y1 - 7 * pixel, 12 * pixel);
  const label = svgElement("text", {x: x1, y: labelY, "font-size": 12 * pixel}, cropLabel(id));
  const handles = (isActive ? HANDLES : []).flatMap(([shareX, shareY, cursor], index) => {
    const place = {cx: x1 + shareX * (x2 - x1), cy: y1 + shareY * (y2 - y1)};
    const grip = {class: "handle", "data-handle": index, cursor: `${cursor}-resize`};
    return [
      svgElement("circle", {...place, r: 4 * pixel}),
      svgElement("circle", {...place, ...grip, r: 12 * pixel}),
    ];
  });
  return svgElement(
    "g",
    {class: classes, style: `--colour: ${colour}`, "data-id": id},
    svgElement("rect", {x: x1, y: y1, width: x2 - x1, height: y2 - y1}),
    (isActive || name || (known && !isFaint)) && label,
    ...handles,
  );
}

// Draws the boxes, the chosen one on top. `dragged` is {id, box}, for one that is under way.
function renderBoxes(dragged) {
  const pixel = 1 / canvas.getScreenCTM().a;
  const top = dragged?.id ?? state.viewer.active;
  const shapes = visibleIds().filter(id => id !== top).map(id => boxShape(id, crop(id).box, pixel));
  if (top !== null) shapes.push(boxShape(top, dragged?.box ?? crop(top).box, pixel));
  byId("boxes").replaceChildren(...shapes);
}

function renderViewer() {
  const {active, ids, position, window, showHidden} = state.viewer;
  const {name, preview, width, height} = viewedImage();
  if (byId("photo").getAttribute("href") !== preview) {
    filled(byId("photo"), {href: preview, width, height}, []);
  }
  canvas.setAttribute("viewBox", window.join(" "));
  renderBoxes();
  const chosen = active === null ? "no box is chosen" : cropLabel(active);
  byId("image-name").textContent = name;
  byId("box-status").textContent = `${position + 1} of ${ids.length} · ${chosen}`;
  byId("show-hidden").checked = Boolean(showHidden);
}

byId("photo").onload = byId("photo").onerror = event => {
  byId("missing").hidden = event.type === "load";
};
byId("close").onclick = closeViewer;
byId("previous").onclick = () => stepCrop(-1);
byId("next").onclick = () => stepCrop(1);
byId("zoom-in").onclick = () => zoomBy(1.6);
byId("zoom-out").onclick = () => zoomBy(1 / 1.6);
byId("show-hidden").onchange = event => updateViewer({showHidden: event.target.checked});
new ResizeObserver(() => state.viewer && renderBoxes()).observe(byId("viewer"));
