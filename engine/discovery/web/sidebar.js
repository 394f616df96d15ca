// The sidebar: a button for each list.

const SAMPLES = 5;

function sidebarButton({list, count, samples}) {
  const button = element(
    "button",
    {"data-kind": list.kind},
    element(
      "span",
      {class: "row"},
      list.kind === "class" && colourDot(list.name),
      element("span", {class: "text"}, listTitle(list)),
      element("span", {class: "muted"}, ` ${count.toLocaleString("en")}`),
    ),
    samples.length && element("span", {class: "samples"}, ...samples.map(id => thumbnail(id))),
  );
  button.onclick = () => {
    update(listView(list));
    focusMain();
  };
  return button;
}

function renderSidebar() {
  const items = sidebarSections().flatMap(([heading, lists]) => {
    const buttons = lists.map(list => {
      const ids = listIds(list);
      const samples = heading === "Groups" ? ids.slice(0, SAMPLES) : [];
      return {list, count: ids.length, samples};
    });
    return lists.length ? [{heading}, ...buttons] : [];
  });
  const make = item => (item.heading ? element("h3", {}, item.heading) : sidebarButton(item));
  const children = renderChildren(byId("sidebar"), items, make);

  // The sidebar is one stop of the Tab key, and the arrows move within it.
  const current = children[items.findIndex(item => isEqual(item.list, state.list))];
  const buttons = byId("sidebar").querySelectorAll("button");
  if (current && current.ariaCurrent !== "true") current.scrollIntoView({block: "nearest"});
  for (const button of buttons) {
    button.setAttribute("aria-current", button === current);
    button.tabIndex = button === (current ?? buttons[0]) ? 0 : -1;
  }
}

byId("sidebar").onkeydown = event => {
  const step = {ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1}[event.key];
  if (!step || event.altKey || event.metaKey) return;
  const buttons = [...byId("sidebar").querySelectorAll("button")];
  buttons[buttons.indexOf(event.target) + step]?.focus();
  event.preventDefault();
};
