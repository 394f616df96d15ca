// Saving the work as a file, the command that teaches it, and opening such a file again.

// Returns a file name that changes with the content. A browser saves a second "named.json" under
// another name, and the command would then teach the first one.
function savedName(text) {
  let hash = 0x811c9dc5; // FNV-1a
  for (const byte of new TextEncoder().encode(text)) hash = Math.imul(hash ^ byte, 0x01000193);
  return `named-${(hash >>> 0).toString(16).padStart(8, "0")}.json`;
}

// Returns the path as one word for a POSIX shell, with a leading ~/ left for the shell to expand.
function shellPath(path) {
  const [, home = "", rest] = path.match(/^(~\/)?(.*)$/s);
  return home + (/^[\w@%+=:,./-]+$/.test(rest) ? rest : `'${rest.replaceAll("'", `'"'"'`)}'`);
}

function renderCommand() {
  const folder = state.downloads.trim().replace(/(?<=[^/])$/, "/");
  const file = shellPath(folder + byId("file-name").textContent);
  byId("command").textContent = `${data.command.before} ${file} ${data.command.after}`.trim();
  byId("copy").textContent = "Copy the command";
}

function summaryLines() {
  const lines = classNames().map(name => {
    const note = data.known.includes(name) ? " (more examples of a known class)" : "";
    return `${name}: ${counted(idsNamed(name).length, "box", "boxes")}${note}`;
  });
  const rejected = rejectedIds().length;
  return rejected ? [...lines, counted(rejected, "rejected box", "rejected boxes")] : lines;
}

function leftOutText() {
  const [unnamed, draft] = [editedIds().filter(isUndecided).length, tidyName(byId("name").value)];
  const boxes = counted(unnamed, "box", "boxes");
  return [
    !classNames().length && "Nothing is named yet, so there is nothing to teach.",
    unnamed && `${boxes} that you drew or adjusted will not be taught without a name.`,
    draft && `You typed “${draft}”, but have not given that name to any crop with Enter.`,
    !pageFolder() && "Move the file into this page’s folder, and give that folder below.",
  ].filter(Boolean).join(" ");
}

function save() {
  if (!editedIds().length) return;
  const text = JSON.stringify(savedFile());
  const href = URL.createObjectURL(new Blob([text], {type: "application/json"}));
  element("a", {href, download: savedName(text)}).click();
  byId("file-name").textContent = savedName(text);
  byId("summary").replaceChildren(...summaryLines().map(line => element("li", {}, line)));
  byId("left-out").textContent = leftOutText();
  byId("downloads").value = state.downloads;
  renderCommand();
  byId("saving").showModal();
}

async function openFile(file) {
  let opened;
  try {
    opened = fromCoco(JSON.parse(await file.text()));
  } catch {
    return say(`${file.name} was not saved by a discovery page. Nothing was changed.`, true);
  }
  const {edits, leftOut} = opened;
  if (!Object.keys(edits).length) {
    return say(`${file.name} has no box in this page’s images. Nothing was changed.`, true);
  }
  const cleared = Object.fromEntries(editedIds().map(id => [id, null]));
  const label = `Opened ${file.name}${editedIds().length ? " in place of the earlier work" : ""}`;
  commit(label, {...cleared, ...edits}, {viewer: null});
  if (leftOut) {
    const boxes = counted(leftOut, "box", "boxes");
    say(`${label}, without its ${boxes} in images that are not here.`, true);
  }
}

byId("save").onclick = save;
byId("open").onclick = () => byId("file").click();
byId("file").onchange = async ({target}) => {
  if (target.files.length) await openFile(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
};
byId("downloads").oninput = ({target}) => {
  update({downloads: target.value});
  renderCommand();
};
byId("copy").onclick = async () => {
  getSelection().selectAllChildren(byId("command"));
  try {
    await navigator.clipboard.writeText(byId("command").textContent);
    byId("copy").textContent = "Copied";
  } catch {
    byId("copy").textContent = "Press Ctrl+C to copy";
  }
};
