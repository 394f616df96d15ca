// The lists of crops. A list is {kind}, with a `number` for a group and a `name` for a class.
// A ranking has its `ids`, the `name` that it is gathering, if any, and the crops `passed` over.

const LISTS = {
  class: {
    title: list => list.name,
    ids: list => idsNamed(list.name),
    hint: "These boxes will be taught. Open one to correct it in its image.",
  },
  group: {
    title: list => `Group ${list.number + 1}`,
    ids: list => (data.groups[list.number] ?? []).filter(isUndecided),
    hint: "Name them all, or select the ones whose box fits one kind of object.",
  },
  ungrouped: {
    title: () => "Ungrouped",
    ids: () => [...editedIds().filter(isDrawn), ...data.ungrouped].filter(isUndecided),
    hint: "These unknown objects are like no group.",
  },
  hidden: {
    title: () => "Below threshold",
    ids: () => data.hidden.filter(isUndecided),
    hint: "These scored too low to be displayed. The best come first.",
  },
  suspects: {
    title: () => "Suspect known",
    ids: () => data.suspects.filter(isUndecided),
    hint: "These were taken for known classes, with a low score or an unusual appearance.",
  },
  rejected: {
    title: () => "Rejected",
    ids: rejectedIds,
    hint: "These are saved as wrong boxes. Unname one to take it back.",
  },
  ranking: {
    title: list => (list.name ? `More like ${list.name}` : "More like the selection"),
    ids: list => list.ids.filter(isUndecided),
    hint: "The most alike come first. Shift-click the last good one to select up to it.",
  },
};

// Returns the class that the open list shows or is gathering, if any.
const openClass = () => classNames().find(name => name === state.list.name);

const listTitle = list => LISTS[list.kind].title(list);
const listIds = list => LISTS[list.kind].ids(list);

// Returns the sidebar's lists under their headings, without the empty lists that are not open.
function sidebarSections() {
  const sections = {
    Classes: classNames().map(name => ({kind: "class", name})),
    Review: ["hidden", "suspects", "rejected"].map(kind => ({kind})),
    Groups: [...data.groups.map((_, number) => ({kind: "group", number})), {kind: "ungrouped"}],
  };
  const isOffered = list => listIds(list).length || isEqual(list, state.list);
  return Object.entries(sections).map(([heading, lists]) => [heading, lists.filter(isOffered)]);
}

const sidebarLists = () => sidebarSections().flatMap(([, lists]) => lists);

// Returns the first list that has something to name, from the group of this number on.
function nextList(number = 0) {
  const groups = data.groups.map((_, index) => ({kind: "group", number: index}));
  const others = ["ungrouped", "hidden", "suspects"].map(kind => ({kind}));
  const lists = [...groups.slice(number), ...groups.slice(0, number), ...others];
  return lists.find(list => listIds(list).length) ?? {kind: "ungrouped"};
}

// Returns the changes of state that show a list from its top.
const listView = list => ({list, selected: [], cursor: null, anchor: null, viewer: null});
