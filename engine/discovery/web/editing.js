// Moving, resizing and drawing boxes in the viewer, and zooming and panning with the pointer.

const MIN_SIDE = 2; // pixels of the image

function imagePoint(event) {
  const toImage = canvas.getScreenCTM().inverse();
  const {x, y} = new DOMPoint(event.clientX, event.clientY).matrixTransform(toImage);
  return [x, y];
}

// Returns the box with its corners in order and inside the image.
function tidyBox([x1, y1, x2, y2]) {
  const {width, height} = viewedImage();
  const [left, right] = [x1, x2].map(x => clamp(x, 0, width)).sort((a, b) => a - b);
  const [top, bottom] = [y1, y2].map(y => clamp(y, 0, height)).sort((a, b) => a - b);
  return [left, top, right, bottom].map(roundTenth);
}

const isLargeEnough = ([x1, y1, x2, y2]) => Math.min(x2 - x1, y2 - y1) >= MIN_SIDE;

// Returns the box moved as far as the image allows, so that it keeps its size.
function shifted([x1, y1, x2, y2], dx, dy) {
  const {width, height} = viewedImage();
  const [x, y] = [clamp(dx, -x1, width - x2), clamp(dy, -y1, height - y2)];
  return tidyBox([x1 + x, y1 + y, x2 + x, y2 + y]);
}

// Returns the box with the sides that a handle holds moved.
function resized([x1, y1, x2, y2], [shareX, shareY], dx, dy) {
  return tidyBox([
    shareX === 0 ? x1 + dx : x1,
    shareY === 0 ? y1 + dy : y1,
    shareX === 1 ? x2 + dx : x2,
    shareY === 1 ? y2 + dy : y2,
  ]);
}

// Moves the chosen box by a few pixels of the screen; or with `isResizing` its lower right corner.
function nudgeBox(directionX, directionY, isResizing) {
  const {active} = state.viewer;
  if (active === null) return;
  const step = Math.max(0.5, 3 / canvas.getScreenCTM().a);
  const [old, dx, dy] = [crop(active).box, directionX * step, directionY * step];
  const box = isResizing ? resized(old, [1, 1], dx, dy) : shifted(old, dx, dy);
  if (isLargeEnough(box)) moveBox(active, box);
}

function drawCentralBox() {
  const [x, y, width, height] = state.viewer.window;
  drawBox(tidyBox([x + 0.4 * width, y + 0.4 * height, x + 0.6 * width, y + 0.6 * height]));
}

// Chooses the smallest box under the point, so that one inside another can be reached.
function chooseBoxAt([x, y]) {
  const holdsPoint = ([x1, y1, x2, y2]) => x1 <= x && x <= x2 && y1 <= y && y <= y2;
  const ids = visibleIds().filter(id => holdsPoint(crop(id).box));
  updateViewer({active: ids.sort((a, b) => area(crop(a).box) - area(crop(b).box))[0] ?? null});
}

function dragWindow(press) {
  const [start, pixel] = [centre(windowBox()), 1 / canvas.getScreenCTM().a];
  function onMove(event) {
    const x = start[0] - (event.clientX - press.clientX) * pixel;
    const y = start[1] - (event.clientY - press.clientY) * pixel;
    updateViewer({window: windowAround(viewedImage(), currentZoom(), [x, y])});
  }
  followDrag(press, onMove, isDrag => isDrag || chooseBoxAt(imagePoint(press)));
}

function dragBox(press) {
  const start = imagePoint(press);
  const handle = HANDLES[press.target.dataset.handle];
  const isNew = !press.target.closest(".active");
  const id = isNew ? nextId() : state.viewer.active;
  let box;

  function onMove(event) {
    if (!state.viewer) return;
    const point = imagePoint(event);
    const [dx, dy] = [point[0] - start[0], point[1] - start[1]];
    if (isNew) box = tidyBox([...start, ...point]);
    else box = handle ? resized(crop(id).box, handle, dx, dy) : shifted(crop(id).box, dx, dy);
    renderBoxes({id, box});
  }

  followDrag(press, onMove, isDrag => {
    if (!state.viewer) return;
    if (!isDrag) handle || chooseBoxAt(start);
    else if (!isLargeEnough(box)) renderBoxes();
    else if (isNew) drawBox(box);
    else moveBox(id, box);
  });
}

canvas.onpointerdown = event => {
  if (!event.isPrimary || event.button === 2) return;
  canvas.setPointerCapture(event.pointerId); // the shape under the pointer is redrawn as it moves
  const isSwipe = event.pointerType === "touch" && !event.target.closest(".active");
  if (isSwipe || event.shiftKey || event.button === 1) dragWindow(event);
  else dragBox(event);
};

byId("add-box").onclick = drawCentralBox;

canvas.onwheel = event => {
  event.preventDefault();
  const [x, y] = imagePoint(event);
  const [left, top, width, height] = state.viewer.window;
  const zoom = currentZoom() * Math.exp(-clamp(event.deltaY, -100, 100) / 300);
  const shares = [(x - left) / width, (y - top) / height];
  updateViewer({window: windowAround(viewedImage(), zoom, [x, y], shares)});
};
