// What the user can do to crops. Each change of the work is one call of `commit`.

// Returns the crops that a command acts on: the image's chosen box, or the selection.
function targets() {
  if (!state.viewer) return state.selected;
  return state.viewer.active === null ? [] : [state.viewer.active];
}

// Returns the crops that a typed name goes to. With no selection, that is the whole group.
function nameTargets() {
  const isWholeGroup = !state.viewer && !state.selected.length && state.list.kind === "group";
  return isWholeGroup ? listIds(state.list) : targets();
}

// Returns the tidied name, or throws the reason why it cannot be a class's.
function checkedName(text) {
  if (!tidyName(text)) throw new Error("Type a name first.");
  if (nameKey(text) === "unknown") {
    throw new Error("“Unknown” is the detector’s word for whatever has no name. Choose another.");
  }
  return tidyName(text);
}

// Returns the name as the detector or one of `names` already spells it.
const spelling = (name, names) =>
  [...data.known, ...names].find(other => nameKey(other) === nameKey(name)) ?? name;

// Returns the crops' edits with a decision ({name}, {rejected} or {}) in place of their last one.
function decided(ids, decision) {
  return Object.fromEntries(ids.map(id => {
    const {name, rejected, ...rest} = state.edits[id] ?? {};
    const edit = {...rest, ...decision};
    return [id, Object.keys(edit).length ? edit : null];
  }));
}

// Returns the changes of view that follow when these crops leave the open list.
function viewAfter(ids) {
  if (state.viewer) return {};
  const [leaving, listed] = [new Set(ids), listIds(state.list)];
  const staying = listed.filter(id => !leaving.has(id));
  if (!staying.length && state.list.kind === "group") {
    return listView(nextList(state.list.number + 1));
  }
  const following = listed.slice(listed.indexOf(state.cursor)).find(id => !leaving.has(id));
  return {cursor: following ?? staying.at(-1) ?? null};
}

function nameCrops(ids, typed) {
  if (!ids.length) return;
  const moving = new Set(ids);
  // A class that moves as a whole may take a new spelling.
  const remaining = classNames().filter(other => idsNamed(other).some(id => !moving.has(id)));
  const name = spelling(typed, remaining);
  const isNew = !classNames().includes(name);

  if (state.list.kind === "class" && !remaining.includes(state.list.name) && !state.viewer) {
    const old = state.list.name;
    const label = isNew || old === name ? `Renamed “${old}” to` : `Merged “${old}” into`;
    return commit(`${label} “${name}”`, decided(ids, {name}), listView({kind: "class", name}));
  }
  const note = data.known.includes(name) ? ", as more examples of a known class" : "";
  const label = `Named ${counted(ids.length, "crop")} “${name}”${note}`;
  commit(label, decided(ids, {name}), viewAfter(ids));
  if (isNew && !state.viewer) findMore(name);
}

function rejectCrops(ids) {
  if (!ids.length) return;
  // A rejection tells the detector that it was wrong, and a drawn box was never its own.
  const drawn = ids.filter(isDrawn);
  const edits = decided(ids, {rejected: true});
  for (const id of drawn) edits[id] = null;
  const verb = drawn.length === ids.length ? "Deleted" : "Rejected";
  commit(`${verb} ${counted(ids.length, "crop")}`, edits, viewAfter(ids));
}

function unnameCrops(ids) {
  const changed = ids.filter(id => !isUndecided(id));
  if (!changed.length) return;
  commit(`Unnamed ${counted(changed.length, "crop")}`, decided(changed, {}), viewAfter(changed));
}

function showRanking(examples, ranking) {
  if (examples.some(id => embeddedId(id) !== undefined)) update(listView(ranking));
  else say("No detection overlaps that drawn box, so there is nothing to compare.", true);
}

const findMore = name => showRanking(idsNamed(name), classRanking(name));

// Ranks by these crops; or, with none, by the class that is open or being gathered.
function moreLikeThis(ids) {
  if (ids.length) showRanking(ids, {kind: "ranking", ids: rankBySimilarity(ids)});
  else if (openClass()) findMore(openClass());
}

function moveBox(id, box) {
  commit("Adjusted a box", {[id]: {...state.edits[id], box}});
}

// A box that is drawn while a class is open or being gathered joins that class.
function drawBox(box) {
  const id = nextId();
  const name = openClass();
  const edit = {image: state.viewer.image, box, ...(name && {name})};
  const label = name ? `Drew a box of “${name}”` : "Drew a box, which needs a name";
  commit(label, {[id]: edit}, {viewer: {...state.viewer, active: id}});
}

function selectAll() {
  const ids = listIds(state.list);
  update({selected: state.selected.length === ids.length ? [] : ids, anchor: null});
}

function invertSelection() {
  const selected = new Set(state.selected);
  update({selected: listIds(state.list).filter(id => !selected.has(id))});
}

function toggleCrop(id) {
  const others = state.selected.filter(other => other !== id);
  const selected = state.selected.includes(id) ? others : [...others, id];
  update({selected, cursor: id, anchor: id});
}

// Selects from the anchor, or from the top, to this crop. It replaces the last such range.
function selectRange(id) {
  const ids = listIds(state.list);
  const start = Math.max(ids.indexOf(state.anchor), 0);
  const rangeTo = end => ids.slice(Math.min(start, end), Math.max(start, end) + 1);
  const last = new Set(state.anchor === null ? [] : rangeTo(ids.indexOf(state.cursor)));
  const kept = state.selected.filter(other => !last.has(other));
  const selected = [...new Set([...kept, ...rangeTo(ids.indexOf(id))])];
  update({selected, cursor: id, anchor: ids[start]});
}

function stepList(step) {
  const lists = sidebarLists();
  const index = lists.findIndex(list => isEqual(list, state.list));
  update(listView(index < 0 ? nextList() : lists.at((index + step) % lists.length)));
}
