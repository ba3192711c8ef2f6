// The two viewers of a case, for its error and its attention, with their choices of layer, sample and head.

const LABELS_WIDTH = 125;  // beside a map with tokens, and the gap to the next
const SMALLEST_MAP = 240, LARGEST_MAP = 640;

function chooser(name, options, chosen, choose) {
  if (options.length < 2) return "";
  const select = element("select", { name, onchange: () => choose(select.selectedIndex) }, ...options.map(text => element("option", {}, text)));
  select.selectedIndex = chosen;
  return element("label", {}, `${name[0].toUpperCase()}${name.slice(1)} `, select);
}

// Fills `box` with one picture. `look` has scale(pane), room(width), describe(pane, value) and the further controls.
function show(box, picture, choice, look) {
  const { sample, head } = choice, panes = Object.keys(picture.panes);
  const again = change => show(box, picture, Object.assign(choice, change), look);
  const readout = element("p", { className: "readout quiet" }, "Point at a cell for its value.");
  const place = (row, column) => [
    picture.sample_name && `${picture.sample_name} ${picture.samples[sample]}`, picture.heads[head],
    placeAlong(picture.rows, sample, row), placeAlong(picture.columns, sample, column),
  ].filter(Boolean).join(", ");
  const values = (row, column) => panes.map(pane => look.describe(pane, matrixOf(picture, pane, sample, head)[row * cellsAlong(picture.columns) + column]));
  const point = (row, column, event) => {
    readout.textContent = `${place(row, column)}: ${values(row, column).join("; ")}`;
    if (event) showTip([place(row, column), ...values(row, column)].join("\n"), event);
  };
  if (picture.worst?.[0] === sample && picture.worst[1] === head) {
    point(...picture.worst.slice(2));
    readout.prepend("The ring marks the worst element. ");
  }

  const thumbnail = (label, index) => element("button", { ariaPressed: index === head, onclick: () => again({ head: index }) },
    paint(picture, matrixOf(picture, look.thumbnails, sample, index), look.scale(look.thumbnails)), label);
  const focused = box.contains(document.activeElement) && document.activeElement;
  const isPooled = picture.rows.step * picture.columns.step > 1;
  box.replaceChildren(
    element("p", { className: "quiet" }, look.caption, isPooled ? " Each cell shows the largest of several elements." : ""),
    element("div", { className: "controls" }, ...look.controls,
      chooser(picture.sample_name || "sample", picture.samples.map(String), sample, index => again({ sample: index })),
      chooser("head", picture.heads, head, index => again({ head: index }))),
    element("div", { className: "heads" }, ...(picture.heads.length > 1 ? picture.heads.map(thumbnail) : [])),
    element("div", { className: "panes" }, ...panes.map(pane => heatmap(picture, pane, sample, head, look.scale(pane), look.room(box.clientWidth), point))),
    readout);
  if (focused) box.querySelector(focused.name ? `[name="${CSS.escape(focused.name)}"]` : "[aria-pressed=true]")?.focus();
}

function showTip(text, event) {
  const tip = Object.assign(document.getElementById("tip"), { textContent: text, hidden: false });
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, document.documentElement.clientWidth - tip.offsetWidth))}px`;
  tip.style.top = `${Math.max(0, event.clientY - tip.offsetHeight - 10)}px`;
}

function showError(box, picture, unit) {
  const scale = errorScale(valuesOf(picture, "error"));
  const height = Math.min(Math.max(cellsAlong(picture.rows) * (LABEL_PIXELS + 2), 100), LARGEST_MAP);
  show(box, picture, { sample: picture.worst[0], head: picture.worst[1] }, {
    caption: "Each element's error, as a multiple of what is allowed. If most are wrong, the score above is higher than any one.",
    controls: [],
    thumbnails: "error",
    scale: () => scale,
    room: width => [width - (picture.rows.tokens.length ? LABELS_WIDTH : 60), height],
    describe: (_, value) => Number.isFinite(value) ? `${number(value, 2)}x ${unit}` : number(value),
  });
}

function showAttention(box, maps, picture, choice) {
  const layers = [...new Set(maps.map(map => map.layer))], inLayer = layer => maps.filter(map => map.layer === layer);
  const turnTo = other => showAttention(box, maps, other, {
    sample: Math.max(0, other.samples.indexOf(picture.samples[choice.sample])),
    head: Math.min(choice.head, other.heads.length - 1),
  });
  const sameIn = layer => inLayer(layer).find(map => map.title === picture.title) ?? inLayer(layer)[0];
  const siblings = inLayer(picture.layer), count = Object.keys(picture.panes).length;
  // Where the maps agree, rounding must not look like a fault.
  const reach = count > 1 && Math.max(largestFinite(valuesOf(picture, "difference")), picture.worst ? 1e-30 : 0.1);
  const rows = cellsAlong(picture.rows), columns = cellsAlong(picture.columns);
  show(box, picture, choice, {
    caption: `Each row shows how much one query attends to each key. ${picture.caption}`,
    controls: [
      chooser("layer", layers, layers.indexOf(picture.layer), index => turnTo(sameIn(layers[index]))),
      chooser("attention", siblings.map(map => map.title), siblings.indexOf(picture), index => turnTo(siblings[index])),
    ],
    thumbnails: picture.worst ? "difference" : "torch",
    scale: pane => pane === "difference" ? differenceScale(reach) : probabilityScale,
    room: width => {
      const needed = Math.max(SMALLEST_MAP, Math.max(rows, columns) * LABEL_PIXELS, width / count - LABELS_WIDTH);
      const side = Math.min(needed, LARGEST_MAP, width - (picture.rows.tokens.length ? LABELS_WIDTH : 60));
      return [side, side];
    },
    describe: (pane, value) => `${pane} ${number(value)}`,
  });
}

// A case's pictures are drawn when it is first opened, and again when the window's width changes.
function drawPictures(node) {
  const source = node.querySelector("script.pictures");
  if (!source || node.drawnAt === innerWidth || !node.clientWidth) return;
  node.drawnAt = innerWidth;
  const { error, unit, maps, firstMap } = JSON.parse(source.textContent);
  for (const old of node.querySelectorAll(".viewer")) old.remove();
  const viewer = (className, title) => {
    const box = element("div");
    source.before(element("section", { className: `viewer ${className}` }, element("h3", {}, title), box));
    return box;
  };
  if (error) showError(viewer("error-map", error.title), error, unit);
  if (!maps.length) return;
  const first = maps[firstMap], layers = new Set(maps.map(map => map.layer));
  const title = layers.size === 1 && first.layer ? `Attention in ${first.layer}` : "Attention";
  const ofError = Math.max(0, first.samples.indexOf(error?.samples[error.worst[0]]));
  showAttention(viewer("attention", title), maps, first, { sample: first.worst?.[0] ?? ofError, head: first.worst?.[1] ?? 0 });
}
