// The keyboard. The help dialog in index.html lists these keys.
// No letter is a shortcut, so that a name which is typed outside its field cannot act on the crops.

const ARROWS = {ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1]};

// Returns the crops that a key acts on: with no selection, the one that visibly has the focus.
function keyTargets() {
  const hasFocus = !state.viewer && grid.querySelector(":focus-visible");
  return targets().length || !hasFocus ? targets() : [state.cursor];
}

const CONTROL_KEYS = {
  z: event => (event.shiftKey ? redo() : undo()),
  y: redo,
  s: save,
  a: () => state.viewer || selectAll(),
  i: () => state.viewer || invertSelection(),
  b: () => state.viewer && drawCentralBox(),
};

const COMMON_KEYS = {
  "/": () => moreLikeThis(targets().length || state.list.name ? targets() : keyTargets()),
  0: () => unnameCrops(keyTargets()),
  Delete: () => rejectCrops(keyTargets()),
  Backspace: () => rejectCrops(keyTargets()),
  "[": () => stepList(-1),
  "]": () => stepList(1),
  "?": () => byId("help").showModal(),
  Escape: () => (state.viewer ? closeViewer() : update({selected: [], anchor: null})),
};

// These work on the crop that has the focus, and leave the buttons their own Space and Enter.
const CROP_KEYS = {
  " ": () => toggleCrop(state.cursor),
  Enter: () => openViewer(state.cursor),
  Home: event => moveCursor(-Infinity, event.shiftKey),
  End: event => moveCursor(Infinity, event.shiftKey),
};

const VIEWER_KEYS = {
  "+": () => zoomBy(1.6),
  "=": () => zoomBy(1.6),
  "-": () => zoomBy(1 / 1.6),
};

function pressArrow(event) {
  const [x, y] = ARROWS[event.key];
  if (!state.viewer) moveCursor(x + y * gridColumns(), event.shiftKey);
  else if (event.shiftKey) nudgeBox(x, y, event.ctrlKey || event.metaKey);
  else if (x) stepCrop(x);
  else stepBox(y);
}

// Returns the function that a key press stands for, if any.
function keyAction(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  // Some keyboards type [ and ] with AltGr, which reads as Control and Alt, or with Alt alone.
  if (event.altKey && !"[]".includes(key)) return undefined;
  const isControl = (event.ctrlKey || event.metaKey) && !event.altKey;
  if (event.target === byId("name")) {
    if (key === "Escape") return focusMain;
    return isControl && key === "s" ? save : undefined;
  }
  if (key in ARROWS) return isControl && !event.shiftKey ? undefined : pressArrow;
  if (isControl) return CONTROL_KEYS[key];
  const name = /^[1-9]$/.test(key) && classNames()[key - 1];
  if (name) return () => nameCrops(keyTargets(), name);
  if (state.viewer) return VIEWER_KEYS[key] ?? COMMON_KEYS[key];
  return (grid.contains(event.target) && CROP_KEYS[key]) || COMMON_KEYS[key];
}

function startsName(event) {
  const isLetter = /^(\p{L}|Dead|Process)$/u.test(event.key); // the last two begin é or 猫
  return isLetter && !event.ctrlKey && !event.metaKey && event.target !== byId("name");
}

addEventListener("keydown", event => {
  if (!event.key || event.defaultPrevented || document.querySelector("dialog[open]")) return;
  const action = keyAction(event);
  if (action) {
    event.preventDefault();
    action(event);
  } else if (startsName(event)) {
    byId("name").focus(); // and the browser types the letter there
    byId("name").select();
  }
});
