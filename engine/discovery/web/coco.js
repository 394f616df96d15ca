// The saved file: COCO JSON, with the rejected boxes and the page's own edits beside it.

const toBbox = ([x1, y1, x2, y2]) => [x1, y1, roundTenth(x2 - x1), roundTenth(y2 - y1)];
const fromBbox = ([x, y, width, height]) => [x, y, x + width, y + height].map(roundTenth);

// Returns the folder that holds this page, where teaching finds the images; or null off the disk.
function pageFolder() {
  if (location.protocol !== "file:") return null;
  const url = new URL(".", location.href);
  try {
    const path = decodeURIComponent(url.pathname).replace(/^\/(?=[A-Za-z]:)/, "");
    return url.host ? `//${url.host}${path}` : path;
  } catch {
    return null; // its name is not UTF-8
  }
}

function toCoco(edits) {
  const crops = Object.entries(edits).map(([id, edit]) => ({...data.crops[id], ...edit}));
  const [named, rejected] = [crops.filter(c => c.name), crops.filter(c => c.rejected)];
  const names = [...new Set(named.map(c => c.name))].sort();
  const images = [...new Set([...named, ...rejected].map(c => c.image))].sort((a, b) => a - b);
  const located = c => ({image_id: c.image + 1, bbox: toBbox(c.box)});
  return {
    info: {description: "Model-labelled boxes that a person has named, corrected or added to"},
    images: images.map(index => {
      const {file_name, width, height} = data.images[index];
      return {id: index + 1, file_name, width, height};
    }),
    annotations: named.map((c, index) => ({
      id: index + 1,
      ...located(c),
      category_id: names.indexOf(c.name) + 1,
      area: roundTenth(area(c.box)),
      iscrowd: 0,
    })),
    categories: names.map((name, index) => ({id: index + 1, name})),
    rejected: rejected.map(located),
  };
}

const savedFile = () => ({
  ...toCoco(state.edits),
  discovery: {folder: pageFolder(), page: data.id, edits: state.edits},
});

// Returns the edits that a saved file stands for, and how many of its boxes are in other images.
// It throws if the file is not COCO JSON.
function fromCoco({discovery, ...coco}) {
  if (discovery?.page === data.id && isEqual(toCoco(discovery.edits), coco)) {
    return {edits: discovery.edits, leftOut: 0};
  }
  // Another page saved it, or a program has changed it: match its boxes to ours.
  const baseName = image => image.file_name.split("/").at(-1);
  const ours = new Map(data.images.map((image, index) => [baseName(image), index]));
  const images = new Map(coco.images.map(image => [image.id, ours.get(baseName(image))]));
  const names = new Map(coco.categories.map(({id, name}) => [id, checkedName(name)]));
  const spelt = id => spelling(names.get(id), [...names.values()]);
  const decisions = [
    ...coco.annotations.map(item => [item, {name: spelt(item.category_id)}]),
    ...(coco.rejected ?? []).map(item => [item, {rejected: true}]),
  ];
  const idsByImage = Map.groupBy(data.crops.keys(), id => data.crops[id].image);
  const edits = {};
  let [drawnId, leftOut] = [data.crops.length, 0];
  for (const [item, decision] of decisions) {
    const [image, box] = [images.get(item.image_id), fromBbox(item.bbox)];
    if (!(area(box) > 0)) throw new Error("a box is empty");
    if (image === undefined) {
      leftOut += 1;
      continue;
    }
    const free = idsByImage.get(image).filter(id => !(id in edits));
    const id = bestOverlap(image, box, free, 0.5);
    if (id === undefined) edits[drawnId++] = {image, box, ...decision};
    else edits[id] = isEqual(box, data.crops[id].box) ? decision : {box, ...decision};
  }
  return {edits, leftOut};
}
