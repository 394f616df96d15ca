// What the detector found. It never changes.
//
//   id          a digest of the images and boxes
//   images      [{name, file_name, preview, width, height}], with paths relative to the page
//   crops       [{image, box, score, known, displayed, thumbnail}]; a crop's id is its index.
//               `box` is x1 y1 x2 y2, and `known` is a class name, or null for an unknown object.
//               Known detections that are not suspect have no thumbnail.
//   groups      [[id]]; `ungrouped`, `hidden` and `suspects` are [id]
//   embeddings  a row of int8 for each crop, whitened and at length 127, in base 64
//   known       the detector's class names
//   context     a thumbnail's side, over its box's longer side
//   command     {before, after}: the shell words around the saved file
const data = JSON.parse(document.getElementById("data").textContent);

const sum = values => values.reduce((total, value) => total + value, 0);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const roundTenth = value => Math.round(value * 10) / 10;
const isEqual = (first, second) => JSON.stringify(first) === JSON.stringify(second);
const counted = (count, one, many = `${one}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

const area = ([x1, y1, x2, y2]) => Math.max(x2 - x1, 0) * Math.max(y2 - y1, 0);
const intersection = (a, b) =>
  area([Math.max(a[0], b[0]), Math.max(a[1], b[1]), Math.min(a[2], b[2]), Math.min(a[3], b[3])]);
const iou = (a, b) => intersection(a, b) / (area(a) + area(b) - intersection(a, b));

const tidyName = text => text.normalize("NFC").trim().replace(/\s+/g, " ");
// What two spellings of one name have in common. Going through upper case folds ß as Python does.
const nameKey = text => tidyName(text).toUpperCase().toLowerCase();
