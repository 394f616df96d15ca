// Drawing the page from the state, and starting it.

// Gives the focus to the image, or to the grid's current crop.
function focusMain(options) {
  (state.viewer ? canvas : tileOf(state.cursor))?.focus(options);
}

// Drops what an undo, or another tab, has taken away. Returns the open list's crops.
function reconcileView() {
  const ids = listIds(state.list);
  const listed = new Set(ids);
  state.selected = state.selected.filter(id => listed.has(id));
  if (!listed.has(state.cursor)) state.cursor = ids[0] ?? null;
  if (state.viewer && !exists(state.viewer.active)) state.viewer.active = null;
  return ids;
}

function render() {
  const [focused, ids] = [document.activeElement, reconcileView()];
  byId("browser").hidden = Boolean(state.viewer);
  byId("viewer").hidden = !state.viewer;
  renderSidebar();
  renderToolbar();
  if (state.viewer) renderViewer();
  else renderGrid(ids);
  if (!focused.checkVisibility() || focused.disabled) focusMain({preventScroll: true});
}

restoreState();
state.list ??= nextList();
say(
  editedIds().length
    ? "Your earlier work on this page is back."
    : "Select crops and type their name. Press ? for help.",
);
