"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const HIT = data.outcomes.length - 1, MAX_RELATIONS = 15, TOP_K = 6, PAGE_SIZE = 8;
const BOX_COLOURS = ["#d62728", "#1f6fc4", "#21873a", "#c85a00", "#8446c9", "#00808a", "#c2258f", "#7a5230", "#697a00", "#2f3f9e"];
const $ = (id) => document.getElementById(id);
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const getTask = () => document.querySelector("[name=task]:checked").value;

// Strings are appended as text nodes, so class names are never parsed as HTML.
function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const createHtml = (tag, attributes, ...children) => populateNode(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function sortTable(heading) {
  const column = heading.cellIndex, body = heading.closest("table").tBodies[0];
  const previousOrder = heading.getAttribute("aria-sort");
  const isDescending = previousOrder ? previousOrder === "ascending" : column > 0;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
  const getText = (row) => row.cells[column].firstChild?.textContent ?? "";
  const getNumber = (row) => parseFloat(getText(row).replaceAll(",", ""));
  const compareRows = (a, b) => (column ? getNumber(a) - getNumber(b) : getText(a).localeCompare(getText(b)));
  const isBlank = (row) => column > 0 && Number.isNaN(getNumber(row));
  body.append(...[...body.rows].sort((a, b) => isBlank(a) - isBlank(b) || (isDescending ? -1 : 1) * compareRows(a, b)));
}

const createBadge = (outcome, text, title = "") =>
  createHtml("span", { class: "badge", style: `background: ${data.colours[outcome]}`, title }, text);

function createMatchBadge(letter, [outcome, rank, predicted]) {
  const name = data.outcomes[outcome];
  const text = rank >= 0 ? `rank ${rank + 1}` : ["no box", "wrong label", `predicted “${predicted}”`, "too low"][outcome];
  return createBadge(outcome, `${letter}: ${text}`, name);
}

// Return an image with the boxes of `rows`, each {subject, object, predicate, prefix, badges}.
// `cardNames` is shared by a card's panels, so that a name has the same colour in all of them.
function createPanel(title, image, objects, rows, note, cardNames) {
  const [width, height] = image.size, unit = Math.max(width / 390, height / 340);
  const canvas = createSvg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "xMinYMin" },
    image.thumbnail ? createSvg("image", { href: image.thumbnail, width, height, preserveAspectRatio: "none" })
                : createSvg("rect", { width, height, fill: "#e9e9e9" }));
  const boxIndices = [...new Set(rows.flatMap((row) => [row.subject, row.object]))];
  const getName = (box) => {
    const sameLabel = boxIndices.filter((other) => objects[other][0] === objects[box][0]);
    return objects[box][0] + (sameLabel.length > 1 ? ` ${sameLabel.indexOf(box) + 1}` : "");
  };
  const getColourKey = (box) => getName(box).replace(/ 1$/, "");
  cardNames.push(...boxIndices.map(getColourKey).filter((name) => !cardNames.includes(name)));
  const getColour = (box) => BOX_COLOURS[cardNames.indexOf(getColourKey(box)) % BOX_COLOURS.length];
  const occupied = [], line = 14 * unit;
  const shapes = boxIndices.map((box) => {
    const [x1, y1, x2, y2] = objects[box][1], length = (getName(box).length * 6.4 + 6) * unit;
    const x = Math.max(0, Math.min(x1, width - length));
    let y = Math.max(0, Math.min(y1 - line, height - line));
    while (occupied.some(([a, b, c]) => x < c && a < x + length && Math.abs(y - b) < line * 0.99)) y += line;
    occupied.push([x, y, x + length]);
    const frame = { x: x1, y: y1, width: Math.max(x2 - x1, 0), height: Math.max(y2 - y1, 0), fill: "none" };
    return [
      createSvg("g", {}, createSvg("rect", { ...frame, stroke: "white", "stroke-width": 3.4 * unit }),
        createSvg("rect", { ...frame, stroke: getColour(box), "stroke-width": 2 * unit })),
      createSvg("g", {}, createSvg("rect", { x, y, width: length, height: line, fill: getColour(box) }),
        createSvg("text", { x: x + 3 * unit, y: y + 10.5 * unit, fill: "white", "font-size": 11 * unit }, getName(box))),
    ];
  });
  canvas.append(...shapes.map(([frame]) => frame), ...shapes.map(([, tag]) => tag));

  const items = rows.map((row) => {
    const createEndpoint = (box) => createHtml("b", { style: `color: ${getColour(box)}` }, getName(box));
    const item = createHtml("li", { tabindex: 0 }, row.prefix ?? "", createEndpoint(row.subject),
      createHtml("span", { class: "predicate" }, row.predicate), createEndpoint(row.object),
      createHtml("span", { class: "badges" }, ...row.badges));
    const setHighlight = (isActive) => boxIndices.forEach((box, index) => shapes[index].forEach((shape) =>
      shape.classList.toggle("faded", isActive && box !== row.subject && box !== row.object)));
    item.onmouseenter = item.onfocus = () => setHighlight(true);
    item.onmouseleave = item.onblur = () => setHighlight(false);
    return item;
  });
  return createHtml("div", { class: "panel" }, createHtml("h4", {}, title), canvas, createHtml("ul", {}, ...items), createHtml("p", {}, note));
}

function createCard(image, relations, models) {
  const predictions = models.map((model) => model.images[image.id]);
  const groundTruth = relations.slice(0, MAX_RELATIONS).map((index) => {
    const [subject, object, predicate] = image.relations[index];
    const badges = predictions.flatMap((prediction, n) => (prediction ? [createMatchBadge("AB"[n], prediction.matches[index])] : []));
    return { subject, object, predicate, badges };
  });
  const overflowNote = relations.length > MAX_RELATIONS ? `and ${relations.length - MAX_RELATIONS} more` : "";
  const cardNames = [], first = createPanel(`Ground truth: ${image.id}`, image, image.objects, groundTruth, overflowNote, cardNames);
  const panels = predictions.map((prediction, n) => {
    const hits = new Set(prediction?.matches.filter(([outcome]) => outcome === HIT).map(([, rank]) => rank));
    const matchedRanks = new Set(relations.slice(0, MAX_RELATIONS).map((index) => prediction?.matches[index][1]));
    const rows = (prediction?.triplets ?? [])
      .filter(([, , , rank]) => rank < TOP_K || matchedRanks.has(rank))
      .map(([subject, object, predicate, rank]) => ({
        subject, object, predicate,
        prefix: createHtml("span", { class: "rank" }, rank + 1),
        badges: hits.has(rank) ? [createBadge(HIT, "hit")] : [],
      }));
    return createPanel(`${"AB"[n]}: ${models[n].name}`, image, prediction?.objects, rows, rows.length ? "" : "No prediction", cardNames);
  });
  return createHtml("article", {}, createHtml("div", { class: "panels" }, first, ...panels));
}

function showGallery(maxCount = PAGE_SIZE) {
  const models = [$("first"), $("second")].flatMap((select) => data.predictions[getTask()]?.[select.value] ?? []);
  const predicate = $("predicate").value, outcome = $("outcome").value;
  const filtered = data.images.flatMap((image) => {
    const matches = models[0]?.images[image.id]?.matches ?? [];
    const relationKeys = image.relations.map(String);
    const relations = [...matches.keys()].filter((index) => relationKeys.indexOf(relationKeys[index]) === index &&
      (!predicate || image.relations[index][2] === predicate) && (!outcome || matches[index][0] === +outcome));
    return relations.length ? [[image, relations]] : [];
  });
  $("count").value = `${filtered.length} of ${data.images.length} images`;
  $("cards").replaceChildren(...filtered.slice(0, maxCount).map(([image, relations]) => createCard(image, relations, models)));
  $("more").hidden = filtered.length <= maxCount;
  $("more").onclick = () => showGallery(maxCount + PAGE_SIZE);
}

function showTask() {
  for (const section of queryAll("[data-task]")) section.hidden = section.dataset.task !== getTask();
  const names = (data.predictions[getTask()] ?? []).map((model) => model.name);
  ["first", "second"].forEach((id, index) => {
    const previousIndex = names.indexOf($(id).selectedOptions[0]?.text);
    $(id).replaceChildren(...names.map((name, n) => new Option(name, n)), ...(index ? [new Option("none", "")] : []));
    $(id).selectedIndex = previousIndex < 0 ? index : previousIndex;
  });
  showGallery();
}

const predicates = [...new Set(data.images.flatMap((image) => image.relations.map((relation) => relation[2])))].sort();
$("predicate").append(new Option("any", ""), ...predicates.map((name) => new Option(name, name)));
$("outcome").append(new Option("any", ""), ...data.outcomes.map((name, n) => new Option(name, n)));
$("filters").onchange = () => showGallery();
for (const button of queryAll(".sortable button")) button.onclick = () => sortTable(button.parentNode);
for (const input of queryAll("[name=task]")) input.onchange = showTask;
for (const select of queryAll(".confusion-model")) {
  select.onchange = () => queryAll(".confusions", select.closest("section")).forEach((block, n) => {
    block.hidden = n !== select.selectedIndex;
  });
}
showTask();
