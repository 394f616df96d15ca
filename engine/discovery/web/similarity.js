// "More like this": ranking the undecided crops by their similarity to some examples.

const MAX_RANKED = 1000;
const SAME_OBJECT = 0.7; // the share of a box that lies in a named one, from which it is a part

const embeddingBytes = atob(data.embeddings ?? "");
const embeddings = new Int8Array(embeddingBytes.length).map((_, i) => embeddingBytes.charCodeAt(i));
const DIMENSIONS = embeddings.length / data.crops.length;

const embedding = id => embeddings.subarray(id * DIMENSIONS, (id + 1) * DIMENSIONS);

// Returns the detected crop whose embedding stands for this one: a drawn box has none of its own.
function embeddedId(id) {
  if (!isDrawn(id)) return id;
  const {image, box} = crop(id);
  return bestOverlap(image, box, [...data.crops.keys()], 0.3);
}

// Returns the detected crop among `ids` that overlaps the box most, and by more than `minIou`.
function bestOverlap(image, box, ids, minIou) {
  let [best, bestIou] = [undefined, minIou];
  for (const id of ids) {
    const overlap = data.crops[id].image === image ? iou(data.crops[id].box, box) : 0;
    if (overlap > bestIou) [best, bestIou] = [id, overlap];
  }
  return best;
}

// Returns a function that gives a crop's cosine with the mean of the examples.
function similarityTo(examples) {
  const mean = new Float32Array(DIMENSIONS);
  for (const id of examples.map(embeddedId).filter(id => id !== undefined)) {
    embedding(id).forEach((value, index) => (mean[index] += value));
  }
  const scale = 127 * Math.hypot(...mean) || 1;
  return id => embedding(id).reduce((dot, value, index) => dot + value * mean[index], 0) / scale;
}

// Returns the ids of the undecided crops, the likeliest further examples first.
function rankBySimilarity(examples, name) {
  const similarity = similarityTo(examples);
  const rivals = name ? classNames().filter(other => other !== name) : [];
  const rivalSimilarities = rivals.map(other => similarityTo(idsNamed(other)));
  const namedByImage = Map.groupBy(editedIds().map(crop).filter(c => c.name), c => c.image);

  function merit(id) {
    const {image, box, score} = crop(id);
    const alike = similarity(id);
    if (alike <= 0) return alike;
    const isPart = other => intersection(box, other.box) > SAME_OBJECT * area(box);
    const hasRival = rivalSimilarities.some(toRival => toRival(id) > alike);
    const isTaken = hasRival || namedByImage.get(image)?.some(isPart);
    // A part looks like its object, and only the detector's score tells them apart.
    return alike * Math.sqrt(Math.max(score, 0.01)) * (isTaken ? 0.3 : 1);
  }

  const candidates = [...data.crops.keys()].filter(id => crop(id).thumbnail && isUndecided(id));
  const merits = new Map(candidates.map(id => [id, merit(id)]));
  return candidates.sort((a, b) => merits.get(b) - merits.get(a)).slice(0, MAX_RANKED);
}

// Returns a ranking of more crops for a class. What the user passed over in the last one goes last.
function classRanking(name) {
  const last = state.list.kind === "ranking" && state.list.name === name ? state.list : null;
  const reached = last?.ids.findLastIndex(id => state.edits[id]?.name === name) ?? 0;
  const passed = new Set(last ? [...last.passed, ...last.ids.slice(0, reached + 1)] : []);
  const ids = rankBySimilarity(idsNamed(name), name);
  ids.sort((a, b) => passed.has(a) - passed.has(b));
  return {kind: "ranking", name, ids, passed: [...passed].filter(isUndecided)};
}
