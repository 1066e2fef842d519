// What all figures share. The scripts in this folder are joined into one module.

const LETTER_PIXELS = 6.2;
const LONGEST_MARK = 32;

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Strings become text nodes. Nothing in these scripts parses HTML.
function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

// Plotly reads tags, entities and %{templates} in its labels, so every text from a trial passes through this.
const inert = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

const shortened = (text, most) => (text.length <= most ? text : `…${text.slice(1 - most)}`);
const grouped = new Intl.NumberFormat("en-US").format;

function number(value, digits = 6) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "+Inf" : "−Inf";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential().replace("+", "") : String(rounded);
}

const quantile = (sorted, share) => sorted[Math.round(share * (sorted.length - 1))];

function axis(settings) {
  const style = { gridcolor: "#eef0f4", linecolor: colour("rule"), zeroline: false, automargin: true };
  return { ...style, exponentformat: "e", separatethousands: true, ...settings };
}

function stepAxis(title, first, last) {
  const whole = last - first < 8 ? { dtick: 1 } : {};
  return axis({ title: { text: inert(title), standoff: 4 }, tickformat: ",d", tickangle: 0, showline: true, ...whole });
}

// A dotted line for each mark, at its `x`. A label with no room joins the one before it, whose hover text names all.
function markLayers(marks, first, last, pixels, layer = "above") {
  const shapes = marks.map(({ x, tone }) => ({
    type: "line", layer, x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: colour(tone), width: 1.2, dash: "dot" },
  }));
  const labels = [];
  for (const mark of marks.filter(({ x }) => x >= first && x <= last).toSorted((a, b) => a.x - b.x)) {
    const at = ((mark.x - first) / (last - first || 1)) * pixels;
    const width = LETTER_PIXELS * (Math.min(mark.label.length, LONGEST_MARK) + 3);
    const taken = labels.at(-1)?.end ?? -Infinity;
    if (at - width >= Math.max(taken, 0)) labels.push({ marks: [mark], xanchor: "right", end: at });
    else if (at >= taken && (at + width <= pixels || !labels.length)) labels.push({ marks: [mark], xanchor: "left", end: at + width });
    else labels.at(-1).marks.push(mark);
  }
  const annotations = labels.map(({ marks: [own, ...more], xanchor }) => ({
    x: own.x, yref: "paper", y: 1, yanchor: "bottom", xanchor, showarrow: false, font: { color: colour(own.tone), size: 11 },
    text: inert(shortened(own.label, LONGEST_MARK)) + (more.length ? ` +${more.length}` : ""),
    hovertext: [own, ...more].map((mark) => `${inert(mark.label)}, at ${grouped(mark.step)}`).join("<br>"),
  }));
  return { shapes, annotations };
}

function plot(area, traces, layout) {
  const style = {
    margin: { l: 8, r: 10, t: 20, b: 8 }, showlegend: false, paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("soft") },
    hovermode: "closest", hoverlabel: { bgcolor: "#fff", font: { color: colour("ink") }, align: "left" },
  };
  const config = { displayModeBar: false, responsive: true, showTips: false, showAxisRangeEntryBoxes: false, doubleClick: false };
  return Plotly.react(area, traces, { ...style, ...layout }, config);
}

// Fills a figure with its caption, and gives the parts that are drawn into.
function frame(figure, title, note) {
  const area = element("div.plot");
  const legend = element("div.legend");
  const controls = element("span.controls");
  // Plotly would take a swipe for a zoom. A tap still reaches it, as a click.
  area.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  figure.replaceChildren(element("figcaption", element("span", title), controls), ...(note ? [element("p.hint", note)] : []), area, legend);
  return { area, legend, controls };
}

// Puts a chart in the order of the Tab key, and tells a screen reader what it is.
function focusable(area, name) {
  Object.assign(area, { tabIndex: 0, role: "application", ariaLabel: name });
}

// The first handler of a key gets it. Keys with a modifier stay the browser's.
function onKeys(node, actions) {
  node.addEventListener("keydown", (event) => {
    if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}

function key(shade, style = "plain") {
  const swatch = element(`i.${style}`);
  swatch.style.color = shade;
  return swatch;
}

function toggle(isOn, changed, ...content) {
  const button = element("button", ...content);
  button.ariaPressed = String(isOn);
  button.onclick = () => {
    button.ariaPressed = String((isOn = !isOn));
    changed(isOn);
  };
  return button;
}
