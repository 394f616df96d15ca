// The open list as a grid of crops, and selecting in it with the pointer.

const BATCH = 120; // crops that are drawn at a time, as the user scrolls
const grid = byId("grid");
let drawnList = null;
let drawnCount = BATCH;
let wasDragged = false; // the click that ends a drag must not toggle a crop

function tile({id}) {
  const {image, known} = crop(id);
  const label = `${cropLabel(id)}, in ${data.images[image].name}`;
  return element(
    "div",
    {class: "crop", role: "option", "data-id": id, "aria-label": label, title: label},
    thumbnail(id, true),
    known && isUndecided(id) && element("span", {class: "tag text"}, known),
    element("span", {class: "expand", title: "Show in its image", "aria-hidden": true}, "⤢"),
  );
}

const tileOf = id => grid.querySelector(`.crop[data-id="${id}"]`);
const idOf = node => Number(node.closest(".crop").dataset.id);

function emptyText() {
  if (data.crops.length) return "No crop is left here.";
  return "The detector found nothing in these images.";
}

function renderGrid(ids) {
  if (drawnList !== state.list) {
    [drawnList, drawnCount] = [state.list, BATCH];
    byId("scroller").scrollTop = 0;
  }
  drawnCount = Math.max(drawnCount, ids.indexOf(state.cursor) + 1);
  const items = ids.slice(0, drawnCount).map(id => ({id, edit: state.edits[id]}));
  const selected = new Set(state.selected);
  renderChildren(grid, items, tile).forEach((node, index) => {
    node.setAttribute("aria-selected", selected.has(ids[index]));
    node.tabIndex = ids[index] === state.cursor ? 0 : -1;
  });

  const {kind} = state.list;
  byId("title").textContent = `${listTitle(state.list)} · ${counted(ids.length, "crop")}`;
  byId("hint").textContent = ids.length ? LISTS[kind].hint : "";
  byId("empty").textContent = ids.length ? "" : emptyText();
  byId("rename").hidden = kind !== "class" || !ids.length;
  byId("rank").hidden = !openClass();
  byId("rank").textContent = kind === "class" ? "Find more" : "Rank again";
  const isAllSelected = ids.length > 0 && selected.size === ids.length;
  byId("select-all").textContent = isAllSelected ? "Select none" : "Select all";
  byId("select-all").disabled = byId("invert").disabled = !ids.length;
}

// Moves the focus by a number of crops, and with `isExtending` the selection's end too.
function moveCursor(step, isExtending) {
  const ids = listIds(state.list);
  if (!ids.length) return;
  const id = ids[clamp(ids.indexOf(state.cursor) + step, 0, ids.length - 1)];
  if (isExtending) {
    state.anchor ??= state.cursor;
    selectRange(id);
  } else {
    update({cursor: id, anchor: null});
  }
  tileOf(id).focus();
}

const gridColumns = () => getComputedStyle(grid).gridTemplateColumns.split(" ").length;

// Adds the crops that a dragged rectangle touches to the selection.
function dragSelection(press) {
  const [scroller, marquee, before] = [byId("scroller"), byId("marquee"), state.selected];
  const startScroll = scroller.scrollTop;

  function onMove(event) {
    const startY = press.clientY + startScroll - scroller.scrollTop;
    const [left, right] = [press.clientX, event.clientX].sort((a, b) => a - b);
    const [top, bottom] = [startY, event.clientY].sort((a, b) => a - b);
    const touched = [...grid.children].filter(node => {
      const rect = node.getBoundingClientRect();
      return rect.left < right && rect.right > left && rect.top < bottom && rect.bottom > top;
    });
    const selected = [...new Set([...before, ...touched.map(idOf)])];
    if (!isEqual(selected, state.selected)) update({selected, anchor: null});
    const margins = [top, innerWidth - right, innerHeight - bottom, left];
    marquee.style.inset = margins.map(margin => `${margin}px`).join(" ");
    marquee.hidden = false;
  }

  followDrag(press, onMove, isDrag => {
    marquee.hidden = true;
    wasDragged = isDrag;
  });
}

byId("scroller").onpointerdown = event => {
  wasDragged = false;
  const isOnScrollbar = event.offsetX >= byId("scroller").clientWidth;
  if (event.pointerType === "mouse" && event.button === 0 && !isOnScrollbar) dragSelection(event);
};

grid.onclick = event => {
  if (wasDragged || !event.target.closest(".crop")) return;
  const id = idOf(event.target);
  if (event.target.closest(".expand")) openViewer(id);
  else if (event.shiftKey) selectRange(id);
  else toggleCrop(id);
};

grid.ondblclick = event => event.target.closest(".crop") && openViewer(idOf(event.target));

new IntersectionObserver(
  entries => {
    if (!entries.at(-1).isIntersecting || drawnCount >= listIds(state.list).length) return;
    drawnCount += BATCH;
    render();
  },
  {root: byId("scroller"), rootMargin: "400px"},
).observe(byId("end"));

byId("select-all").onclick = selectAll;
byId("invert").onclick = invertSelection;
byId("rank").onclick = () => findMore(state.list.name);
byId("rename").onclick = () => {
  update({selected: listIds(state.list)});
  say("Type a new name, or the name of the class to merge into.");
  byId("name").focus();
};
