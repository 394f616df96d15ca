// The bars above and below the crops: progress, history, and what can be done to the selection.

function classButton({name, key}) {
  const button = element(
    "button",
    {title: `Name the selection “${name}”`},
    colourDot(name),
    element("span", {class: "text"}, name),
    key <= 9 && element("kbd", {"aria-hidden": true}, String(key)),
  );
  button.onclick = () => nameCrops(targets(), name);
  return button;
}

// Returns the name that an empty field stands for: that of the class which is being gathered.
const suggestedName = () => (state.list.kind === "ranking" && openClass()) || "";

function applyText(count) {
  if (state.viewer) return "Name the box";
  if (!count) return "Name";
  return `Name ${state.selected.length ? "" : "all "}${count.toLocaleString("en")}`;
}

function renderToolbar() {
  const [names, ids] = [classNames(), targets()];
  const named = sum(names.map(name => idsNamed(name).length));
  byId("progress").textContent = named
    ? `${counted(named, "box", "boxes")} in ${counted(names.length, "class", "classes")}`
    : "Nothing is named yet";
  for (const id of ["undo", "redo"]) {
    byId(id).disabled = !state[id].length;
    byId(id).title = state[id].at(-1)?.label ?? "";
  }
  byId("save").disabled = !editedIds().length;
  byId("warning").hidden = isWorkKept;

  byId("message").textContent = state.message;
  byId("message").classList.toggle("error", state.isError);
  byId("name").placeholder = suggestedName() || "What is this?";
  byId("apply").textContent = applyText(nameTargets().length);
  const suggestions = [...new Set([...names, ...data.known])];
  renderChildren(byId("names"), suggestions, name => new Option(name));
  const classes = names.map((name, index) => ({name, key: index + 1}));
  renderChildren(byId("classes"), classes, classButton).forEach((button, index) => {
    button.disabled = !ids.length;
    button.classList.toggle("suggested", names[index] === suggestedName());
  });
  for (const id of ["like", "view", "reject"]) byId(id).disabled = !ids.length;
  byId("view").hidden = Boolean(state.viewer);
  byId("clear").disabled = ids.every(isUndecided);
  byId("reject").textContent = ids.length && ids.every(isDrawn) ? "Delete" : "Reject";
}

byId("naming").onsubmit = event => {
  event.preventDefault();
  if (!nameTargets().length) return say("Select the crops to name first.", true);
  let name;
  try {
    name = checkedName(byId("name").value || suggestedName());
  } catch (error) {
    return say(error.message, true);
  }
  byId("name").value = "";
  nameCrops(nameTargets(), name);
  focusMain();
};

byId("undo").onclick = undo;
byId("redo").onclick = redo;
byId("like").onclick = () => moreLikeThis(targets());
byId("view").onclick = () => openViewer(state.selected.at(-1));
byId("clear").onclick = () => unnameCrops(targets());
byId("reject").onclick = () => rejectCrops(targets());
byId("show-help").onclick = () => byId("help").showModal();
