// Draws one matrix of a picture, with its labels, its legend and its worst element.

const LABEL_PIXELS = 12;  // the least room for a token's label
const LARGEST_CELL = 36, LONGEST_LABEL = 14;

// Text always goes in as text, never as markup.
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const cellsAlong = axis => Math.ceil(axis.length / axis.step);

function valuesOf(picture, pane) {
  if (typeof picture.panes[pane] === "string") {
    const text = atob(picture.panes[pane]), bytes = new Uint8Array(text.length);
    for (let place = 0; place < text.length; ++place) bytes[place] = text.charCodeAt(place);
    picture.panes[pane] = new Float32Array(bytes.buffer);
  }
  return picture.panes[pane];
}

function matrixOf(picture, pane, sample, head) {
  const size = cellsAlong(picture.rows) * cellsAlong(picture.columns), start = (sample * picture.heads.length + head) * size;
  return valuesOf(picture, pane).subarray(start, start + size);
}

// One pixel for each cell. The style sheet enlarges it.
function paint(picture, matrix, scale) {
  const canvas = element("canvas", { width: cellsAlong(picture.columns), height: cellsAlong(picture.rows) });
  const image = new ImageData(canvas.width, canvas.height);
  matrix.forEach((value, place) => image.data.set([...colourOf(scale, value), 255], 4 * place));
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function tokenAt(axis, sample, cell) {
  return axis.tokens.length ? axis.tokens[Math.min(sample, axis.tokens.length - 1)][cell] : undefined;
}

// Such as: query 3 "cat", or: keys 8 to 15.
function placeAlong(axis, sample, cell) {
  const first = axis.first + cell * axis.step, last = Math.min(first + axis.step, axis.first + axis.length) - 1;
  const token = tokenAt(axis, sample, cell);
  if (!axis.name) return "";
  return `${axis.name} ${first}${last > first ? ` to ${last}` : ""}${token === undefined ? "" : ` "${token}"`}`;
}

function labels(axis, sample, pixels, side) {
  const count = cellsAlong(axis), hasTokens = axis.tokens.length > 0 && pixels / count >= LABEL_PIXELS - 0.5;
  const room = side === "rows" ? 18 : 8 * String(axis.first + axis.length).length + 14;
  const every = hasTokens ? 1 : 2 ** Math.max(0, Math.ceil(Math.log2(room * count / pixels)));
  const box = element("div", { className: `labels ${side}${hasTokens ? " upright" : ""}` });
  for (let cell = 0; cell < count; ++cell) {
    const index = axis.first + cell * axis.step;
    let text = cell % every || !axis.name ? "" : String(index);
    if (hasTokens) text = `${[...tokenAt(axis, sample, cell).trim()].slice(0, LONGEST_LABEL).join("") || "␣"} ${index}`;
    box.append(element("span", {}, text));
  }
  box.style[side === "rows" ? "height" : "width"] = `${pixels}px`;
  return box;
}

function legend(scale, matrix) {
  const css = colour => `rgb(${colour.join(" ")})`;
  const bar = (className, stops) => element("i", { className, style: `background: linear-gradient(to right, ${stops.map(css)})` });
  const box = element("div", { className: "legend" });
  for (const item of scale.legend) box.append(typeof item === "string" ? element("span", {}, item) : bar("", item));
  if (matrix.includes(NaN)) box.append(bar("swatch", [LEFT_OUT, LEFT_OUT]), "left out");
  if (matrix.includes(Infinity)) box.append(bar("swatch", [NOT_FINITE, NOT_FINITE]), "NaN or infinite");
  return box;
}

// `room` is [width, height] in pixels. `point(row, column, event)` is called as the pointer or the arrow keys move.
function heatmap(picture, pane, sample, head, scale, room, point) {
  const rows = cellsAlong(picture.rows), columns = cellsAlong(picture.columns), matrix = matrixOf(picture, pane, sample, head);
  const width = Math.min(room[0], columns * LARGEST_CELL), height = Math.min(room[1], rows * LARGEST_CELL);
  const canvas = Object.assign(paint(picture, matrix, scale), { tabIndex: 0, role: "img", ariaLabel: `${picture.title}: ${pane}` });
  const plot = element("div", { className: "plot", style: `width: ${width}px; height: ${height}px` }, canvas);
  let [row, column] = [0, 0];
  if (picture.worst?.[0] === sample && picture.worst[1] === head) {
    [row, column] = picture.worst.slice(2);
    plot.append(element("div", { className: "mark", style: `top: ${(row + 0.5) / rows * 100}%; left: ${(column + 0.5) / columns * 100}%` }));
  }
  const move = (newRow, newColumn, event) => {
    row = Math.min(Math.max(Math.floor(newRow), 0), rows - 1);
    column = Math.min(Math.max(Math.floor(newColumn), 0), columns - 1);
    point(row, column, event);
  };
  canvas.onpointermove = canvas.onpointerdown = event => move(event.offsetY / height * rows, event.offsetX / width * columns, event);
  canvas.onpointerleave = () => document.getElementById("tip").hidden = true;
  canvas.onkeydown = event => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step) return;
    event.preventDefault();
    move(row + step[0], column + step[1]);
  };
  const grid = element("div", { className: "heatmap" },
    element("div", { className: "row-name" }, picture.rows.name), labels(picture.rows, sample, height, "rows"), plot,
    labels(picture.columns, sample, width, "columns"), element("div", { className: "column-name" }, picture.columns.name));
  const title = Object.keys(picture.panes).length > 1 ? [element("figcaption", {}, pane)] : [];
  return element("figure", {}, ...title, grid, legend(scale, matrix));
}
