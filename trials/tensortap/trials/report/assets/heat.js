// Heat maps of layers by steps, with the first layer on top.

const SHARES = [[0, "#f1f4f8"], [0.5, "#e9b44c"], [1, "#8f1d21"]];
const SIZES = [[0, "#f4f7d8"], [0.25, "#a9dcc0"], [0.5, "#4ba9c4"], [0.75, "#2d5fa6"], [1, "#141f52"]];
const ZERO = "#c9cdd4";
const ROW_PIXELS = 14;
const FEW_COLUMNS = 100;
const MOST_SPIKES = 30;
const DOUBLE_CLICK_MS = 300;

// In powers of ten, over all maps of one topic. A few extreme cells do not stretch it.
function colourRange(maps) {
  const cells = maps.flatMap((map) => map.cells.flat()).filter((cell) => typeof cell === "number" && cell > 0);
  const sorted = Float64Array.from(cells.length ? cells : [1], Math.log10).sort();
  const [lower, upper] = [quantile(sorted, 0.25), quantile(sorted, 0.75)];
  const fence = 2 * (upper - lower) + 1;
  const [low, high] = [Math.max(quantile(sorted, 0.005), lower - fence), Math.min(quantile(sorted, 0.995), upper + fence)];
  const room = Math.max(1.2 - (high - low), 0) / 2;
  return [low - room, high + room];
}

function colourScale(topic, maps) {
  const colorbar = { thickness: 10, outlinewidth: 0, xpad: 4, ypad: 0, tickfont: { size: 10 } };
  if (topic.scale === "share") return { zmin: 0, zmax: 1, colorscale: SHARES, colorbar: { ...colorbar, tickformat: ".0%" } };
  const [zmin, zmax] = colourRange(maps);
  const stride = Math.ceil((zmax - zmin) / 6);
  const tickvals = [];
  for (let power = Math.floor(zmin); power <= zmax; power += stride) {
    tickvals.push(power, ...(zmax - zmin < 2.5 ? [power + Math.log10(3)] : []));
  }
  return { zmin, zmax, colorscale: SIZES, colorbar: { ...colorbar, tickvals, ticktext: tickvals.map((power) => number(10 ** power, 1)) } };
}

// The automatic schedule saves ever more rarely. To scale, its first steps would vanish and its last would fill the map.
function evenColumns(steps) {
  const place = (step) => {
    const next = steps.findIndex((saved) => saved >= step);
    return steps[next] === step ? next : (next < 0 ? steps.length : next) - 0.5;
  };
  const xaxis = ([start, stop], pixels) => {
    const stride = Math.ceil((stop - start) / Math.max(pixels / 50, 2));
    const tickvals = [...steps.keys()].filter((column) => (steps.length - 1 - column) % stride === 0);
    const ticktext = tickvals.map((column) => grouped(steps[column]));
    return axis({ title: { text: "saved steps", standoff: 4 }, tickvals, ticktext, tickangle: 0, ticks: "outside", ticklen: 3 });
  };
  return { x: [...steps.keys(), steps.length].map((column) => column - 0.5), xaxis, place };
}

// A column reaches halfway to its neighbours, and the outer ones are wide enough to be seen.
function columnsToScale(firsts, lasts) {
  const rim = Math.max(0.5, (lasts.at(-1) - firsts[0]) / 150);
  const x = [firsts[0] - rim, ...firsts.slice(1).map((step, index) => (lasts[index] + step) / 2), lasts.at(-1) + rim];
  return { x, xaxis: (range) => stepAxis("step", ...range), place: (step) => Math.min(Math.max(step, x[0]), x.at(-1)) };
}

// One cell among thousands is too small to be noticed.
function spikesIn(cells, isLog) {
  const apart = (a, b) => (a === b ? 0 : isLog ? Math.abs(Math.log10(a) - Math.log10(b)) : 3 * Math.abs(a - b));
  return cells
    .flatMap((values, row) => values.map((cell, column) => {
      const beside = [values[column - 1] ?? values[column + 2], values[column + 1] ?? values[column - 2]];
      return { row, column, size: Math.min(apart(cell, beside[0]), apart(cell, beside[1]), 1e3) };
    }).filter(({ size }) => size >= 1))
    .sort((a, b) => b.size - a.size)
    .slice(0, MOST_SPIKES);
}

// Nothing, if all cells are alike.
function largestIn(cells) {
  const finite = cells.flatMap((values, row) => values.map((cell, column) => ({ row, column, cell }))).filter(({ cell }) => Number.isFinite(cell));
  const largest = finite.reduce((best, one) => (one.cell > best.cell ? one : best), finite[0]);
  return finite.some(({ cell }) => cell < largest.cell) ? largest : undefined;
}

async function drawHeat(figure, map, peers, open) {
  const { topic, rows } = map;
  const title = [map.run, topic.title].filter(Boolean).join(": ");
  const parts = frame(figure, title, topic.note);
  const { area, legend } = parts;
  // Two runs get the same columns, each blank where only the other was saved.
  const shared = [...new Set(peers.flatMap((peer) => peer.firsts))].sort((a, b) => a - b);
  const isRegular = shared.length > 12 && shared.at(-2) - shared.at(-3) === shared[1] - shared[0];
  const isSparse = shared.length <= FEW_COLUMNS && !isRegular && peers.every((peer) => String(peer.firsts) === String(peer.lasts));
  const { firsts, lasts } = isSparse ? { firsts: shared, lasts: shared } : map;
  const columns = firsts.map((step) => map.firsts.indexOf(step));
  const cells = map.cells.map((row) => columns.map((column) => Number(row[column])));
  const isLog = topic.scale === "log";
  const { x, xaxis, place } = isSparse ? evenColumns(firsts) : columnsToScale(firsts, lasts);
  const y = [...rows.keys(), rows.length].map((row) => row - 0.5);
  const layer = (pick, style) => ({
    type: "heatmap", x, y, z: cells.map((row) => row.map(pick)), hoverongaps: false, hoverinfo: "text", text, ...style,
  });
  const whens = firsts.map((step, index) => (step === lasts[index] ? grouped(step) : `${grouped(step)} to ${grouped(lasts[index])}`));
  const said = (cell) => (cell === Infinity ? "NaN or Inf" : Number.isNaN(cell) ? "not saved" : isLog ? number(cell) : `${number(100 * cell, 3)}%`);
  const told = ({ row, column }) => `${said(cells[row][column])} in ${rows[row][0]} at ${whens[column]}`;
  const middle = (column) => (x[column] + x[column + 1]) / 2;
  const text = cells.map((row, index) => {
    const label = inert(shortened(rows[index][0], 80));
    return row.map((cell, column) => `${label}<br>${inert(said(cell))} at ${whens[column]}`);
  });
  const size = (cell) => (!Number.isFinite(cell) ? null : !isLog ? cell : cell > 0 ? Math.log10(cell) : null);
  const traces = [layer(size, colourScale(topic, peers))];
  for (const [value, shade, label] of [[Infinity, colour("not-finite"), "NaN or Inf"], ...(isLog ? [[0, ZERO, "0"]] : [])]) {
    if (cells.some((row) => row.includes(value))) {
      traces.push(layer((cell) => (cell === value ? 1 : null), { colorscale: [[0, shade], [1, shade]], showscale: false }));
      legend.append(element("span", key(shade, "cell"), label));
    }
  }
  if (cells.some((row) => row.includes(NaN))) legend.append(element("span", "Blank where nothing was saved"));
  const largest = largestIn(cells);
  if (largest) {
    const marker = { symbol: "diamond", size: 10, color: "#fff", line: { width: 2, color: colour("ink") } };
    traces.push({ x: [middle(largest.column)], y: [largest.row], mode: "markers", marker, hoverinfo: "skip", cliponaxis: false });
    legend.append(element("span", `◇ largest: ${told(largest)}`));
  }
  const spikes = isSparse ? [] : spikesIn(cells, isLog);
  if (spikes.length) {
    const marker = { symbol: "circle-open", size: 11, color: colour("run1"), line: { width: 2 } };
    const [across, down] = [spikes.map(({ column }) => middle(column)), spikes.map(({ row }) => row)];
    traces.push({ x: across, y: down, mode: "markers", marker, hoverinfo: "text", hovertext: spikes.map(({ row, column }) => text[row][column]) });
    legend.append(element("span", key(colour("run1"), "ring"), "stands out from the steps beside it"));
  }
  const height = Math.min(Math.max(rows.length * ROW_PIXELS, 150), 520);
  area.style.height = `${height + 60}px`;
  // The cell that the keyboard is on. It shows once a key has moved it.
  const cursor = { row: 0, column: 0, ...largest, isShown: false };
  const readout = Object.assign(element("p.hint.readout"), { role: "status" });
  const move = (down, across) => () => {
    cursor.row = Math.min(Math.max(cursor.row + down * cursor.isShown, 0), rows.length - 1);
    cursor.column = Math.min(Math.max(cursor.column + across * cursor.isShown, 0), firsts.length - 1);
    cursor.isShown = true;
    readout.textContent = `${told(cursor)}. Enter opens it.`;
    if (cursor.row > view.rows?.[0] || cursor.row < view.rows?.[1]) view.rows = null;
    view.reveal(middle(cursor.column));
  };
  onKeys(area, {
    ArrowUp: move(-1, 0), ArrowDown: move(1, 0), ArrowLeft: move(0, -1), ArrowRight: move(0, 1),
    Home: move(0, -firsts.length), End: move(0, firsts.length), Enter: () => open(rows[cursor.row][1]),
  });
  const view = zoomable(parts, [x[0], x.at(-1)], redraw, () => middle(cursor.column));

  function redraw() {
    const range = view.rows ?? [y.at(-1), y[0]];
    const tickvals = [...rows.keys()].filter((row) => row % Math.ceil(((range[0] - range[1]) * ROW_PIXELS) / height) === 0);
    const isNarrow = area.clientWidth < 480;
    const pixels = area.clientWidth - 160;
    const { shapes, annotations } = markLayers(map.marks.map((mark) => ({ ...mark, x: place(mark.step) })), ...view.range, pixels);
    const box = { x0: x[cursor.column], x1: x[cursor.column + 1], y0: y[cursor.row], y1: y[cursor.row + 1], line: { color: colour("run1"), width: 2.5 } };
    return plot(area, traces, {
      xaxis: { ...xaxis(view.range, pixels), showgrid: false, range: [...view.range] },
      yaxis: axis({
        range: [...range], showgrid: false, ticks: "", tickvals, tickfont: { size: 10 },
        ticktext: tickvals.map((row) => `${inert(shortened(rows[row][0], isNarrow ? 16 : 32))} `),
      }),
      shapes: cursor.isShown ? [...shapes, box] : shapes, annotations,
    });
  }

  focusable(area, `${title}, a heat map. The arrow keys move between cells, Enter opens a tensor, and plus and minus zoom.`);
  figure.append(readout);
  await redraw();
  view.listen();
  // A click waits, since it may be the first half of the double click that zooms out.
  let waiting;
  area.on("plotly_click", ({ points }) => {
    clearTimeout(waiting);
    waiting = setTimeout(() => open(rows[Math.round(points[0].y)][1]), DOUBLE_CLICK_MS);
  });
  area.on("plotly_doubleclick", () => setTimeout(() => clearTimeout(waiting)));
}
