// The one object that the page is drawn from, and the only ways to change the work in it.

const MAX_UNDO = 200;

const state = {
  // The work. `edits` maps a crop's id to {name, rejected, box}, each of them optional.
  // A drawn box has a new id, and an `image` as well.
  edits: {},
  names: [], // every name in order of its first use, which gives it its colour and key
  undo: [], // [{label, before, after}]: the changed crops' edits, or null for none
  redo: [],

  list: null, // {kind, ...}, as lists.js describes
  selected: [],
  cursor: null, // the crop that has the grid's focus
  anchor: null, // where a selected range starts
  viewer: null, // {image, active, position, window, showHidden}: see viewer.js
  message: "",
  isError: false,
  downloads: "~/Downloads",
};

const isDrawn = id => id >= data.crops.length;
const exists = id => !isDrawn(id) || id in state.edits;
const crop = id => ({...data.crops[id], ...state.edits[id]});
const isUndecided = id => !state.edits[id]?.name && !state.edits[id]?.rejected;
const editedIds = () => Object.keys(state.edits).map(Number);
const allIds = () => [...data.crops.keys(), ...editedIds().filter(isDrawn)];
const idsNamed = name => editedIds().filter(id => state.edits[id].name === name);
const rejectedIds = () => editedIds().filter(id => state.edits[id].rejected);
const nextId = () => Math.max(data.crops.length - 1, ...editedIds()) + 1;

// Returns the names that have a crop.
function classNames() {
  const used = new Set(Object.values(state.edits).map(edit => edit.name));
  return state.names.filter(name => used.has(name));
}

const classColour = name => `hsl(${(state.names.indexOf(name) * 137.5 + 35) % 360} 85% 58%)`;

function update(changes = {}) {
  Object.assign(state, changes);
  render();
  storeView();
}

function say(message, isError = false) {
  update({message, isError});
}

function applyEdits(edits) {
  for (const [id, edit] of Object.entries(edits)) {
    if (edit) state.edits[id] = edit;
    else delete state.edits[id];
    if (edit?.name && !state.names.includes(edit.name)) state.names.push(edit.name);
  }
  storeWork();
}

// Replaces some crops' edits, as one step that can be undone. `view` holds other changes of state.
function commit(label, after, view = {}) {
  const before = Object.fromEntries(Object.keys(after).map(id => [id, state.edits[id] ?? null]));
  if (!isEqual(before, after)) {
    state.undo = [...state.undo, {label, before, after}].slice(-MAX_UNDO);
    state.redo = [];
    applyEdits(after);
  }
  update({message: `${label}.`, isError: false, selected: [], anchor: null, ...view});
}

function travel(from, to, side, verb) {
  const step = from.pop();
  if (!step) return;
  to.push(step);
  applyEdits(step[side]);
  update({message: `${verb}: ${step.label}.`, isError: false, selected: [], anchor: null});
}

const undo = () => travel(state.undo, state.redo, "before", "Undone");
const redo = () => travel(state.redo, state.undo, "after", "Redone");
