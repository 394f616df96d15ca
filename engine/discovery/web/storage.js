// Keeping the state in the browser: the work for good, and the view and history for this tab.

// Pages on file:// can share one store, so the key comes from the page's content.
const STORAGE_KEY = `oddspot-discovery-${data.id}`;
let isWorkKept = true;

// Returns whether it worked. A browser may refuse storage, or have no room left.
function tryStorage(action) {
  try {
    action();
    return true;
  } catch {
    return false;
  }
}

function storeWork() {
  const text = JSON.stringify({edits: state.edits, names: state.names});
  isWorkKept = tryStorage(() => localStorage.setItem(STORAGE_KEY, text));
}

function storeView() {
  // The history is left out of each click's write, and follows when the page is left.
  const {edits, names, undo, redo, message, isError, ...view} = state;
  tryStorage(() => sessionStorage.setItem(STORAGE_KEY, JSON.stringify(view)));
}

function storeHistory() {
  const {edits, names, undo, redo} = state;
  const text = JSON.stringify({edits, names, undo, redo});
  tryStorage(() => sessionStorage.setItem(`${STORAGE_KEY}-history`, text));
}

// Takes the stored work. If another tab has changed it, this tab's history no longer applies.
function loadWork() {
  const earlier = state.edits;
  tryStorage(() => Object.assign(state, JSON.parse(localStorage.getItem(STORAGE_KEY))));
  if (!isEqual(earlier, state.edits)) Object.assign(state, {undo: [], redo: []});
}

function restoreState() {
  for (const key of [STORAGE_KEY, `${STORAGE_KEY}-history`]) {
    tryStorage(() => Object.assign(state, JSON.parse(sessionStorage.getItem(key))));
  }
  loadWork();
}

function followOtherTabs() {
  if (!isWorkKept) return; // the stored work is older than this tab's
  loadWork();
  update();
}

addEventListener("pagehide", storeHistory);
addEventListener("pageshow", event => event.persisted && followOtherTabs());
addEventListener("storage", event => event.key === STORAGE_KEY && followOtherTabs());
addEventListener("beforeunload", event => isWorkKept || event.preventDefault());
