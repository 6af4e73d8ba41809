// The charts and tables that share one time axis. `timeline.py` writes their data.
"use strict";

const ACCOUNT_COLOURS = ["#1f5fbf", "#565c66", "#d9902f", "#3d9970", "#a64d9f", "#3aa6b9", "#b5524a", "#8a7b28", "#e377c2", "#222"];
const ASSET_COLOURS = ["#4c78a8", "#f58518", "#54a24b", "#e45756", "#72b7b2", "#eeca3b", "#b279a2", "#9d755d"];
const BUY = "#1a8754", SELL = "#c0392b", CLOSE = "#7a7f87";
const MAX_MARKS = 1500, PAGE_ROWS = 12, DAY = 864e5;

const unpack = (text, Type = Float32Array) =>
  new Type(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
const named = (list = []) => list.map(([name, text]) => ({ name, values: unpack(text) }));
const plain = (text) => text.replace(/[&<>]/g, (c) => `&#${c.charCodeAt(0)};`); // Plotly reads tags
const formatter = (options) => {
  const format = new Intl.NumberFormat("en-US", options).format;
  return (value) => (Number.isFinite(value) ? format(value) : "n/a");
};
const PERCENT = { style: "percent", minimumFractionDigits: 1 };
const percent = formatter({ ...PERCENT, signDisplay: "negative" });
const share = formatter({ ...PERCENT, minimumFractionDigits: 2, signDisplay: "negative" });
const signed = formatter({ maximumSignificantDigits: 6, signDisplay: "exceptZero" });
const change = formatter({ ...PERCENT, signDisplay: "exceptZero" });
const amount = formatter({ maximumSignificantDigits: 6 });
const money = formatter({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
const count = formatter({});

// The first index at which `sorted` is at least `value`.
function bisect(sorted, value) {
  let low = 0, high = sorted.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

function fillTable(table, headings, rows) {
  const head = headings.map((text) => element("th", { scope: "col" }, text));
  const body = rows.map(([name, ...cells]) =>
    element("tr", {}, element("th", { scope: "row" }, element("span", {}, name)), ...cells.map((c) => element("td", {}, c))));
  table.replaceChildren(element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...body));
}

function unpackFills(fills) {
  if (!fills) return [];
  const times = unpack(fills.times, Float64Array);
  const [asset, reason] = [fills.asset, fills.reason].map((text) => unpack(text, Uint16Array));
  const [quantity, price, cost] = [fills.quantity, fills.price, fills.cost].map((text) => unpack(text));
  return Array.from(unpack(fills.bar, Uint32Array), (bar, i) => ({
    time: times[bar], asset: fills.assets[asset[i]], reason: fills.reasons[reason[i]],
    quantity: quantity[i], price: price[i], cost: cost[i], size: Math.abs(quantity[i] * price[i]),
  }));
}

class Timeline {
  constructor(root) {
    const data = dataAfter(root);
    Object.assign(this, { root, data, page: 0, hidden: new Set() });
    this.times = unpack(data.times, Float64Array);
    for (const key of ["equity", "seeds", "drawdown", "weights", "prices", "units"]) this[key] = named(data[key]);
    for (const key of ["long", "short", "costs"]) this[key] = data[key] && unpack(data[key]);
    this.fills = unpackFills(data.fills);
    this.fillTimes = this.fills.map((fill) => fill.time);
    [this.first, this.last] = [0, this.times.length - 1]; // the rows in view
    this.has = {
      spans: data.spans.length, weights: this.weights.length, fills: this.fills.length,
      costs: this.costs?.at(-1), many: this.weights.length > ASSET_COLOURS.length,
    };
    for (const node of root.querySelectorAll("[data-needs]")) if (!this.has[node.dataset.needs]) node.remove();
    this.buildLegends();
    this.bindControls();
    keepDrawn(() => this.render());
  }

  find(selector) { return this.root.querySelector(selector); }
  control(name) { return this.find(`[name=${name}]`) ?? {}; }
  iso(time) { return new Date(time).toISOString().slice(0, { day: 10, minute: 16, second: 19 }[this.data.unit]); }
  label(time) { return this.iso(time).replace("T", " "); }
  inView(values) { return values.slice(this.first, this.last + 1); }
  get asset() { return this.control("asset").selectedIndex; }

  buildLegends() {
    this.equity.forEach(({ name }, i) => {
      const box = element("input", { type: "checkbox", checked: true });
      box.style.accentColor = ACCOUNT_COLOURS[i % ACCOUNT_COLOURS.length];
      box.onchange = () => { this.hidden[box.checked ? "delete" : "add"](i); this.drawEquity(); };
      this.find("[data-for=equity]").append(element("label", {}, box, name));
    });
    const key = (where, name, colour) => this.find(`[data-for=${where}]`)
      .append(element("span", {}, element("i", { style: `background:${colour}` }), name));
    if (this.seeds.length) key("equity", "each seed", "#b5cae9");
    this.drawdown.forEach(({ name }, i) => key("drawdown", name, ACCOUNT_COLOURS[i]));
    if (!this.has.weights) return;
    for (const { name, colour } of this.exposures()) key("exposure", name, colour);
    for (const [name, mark, colour] of [["close", "\u2014", CLOSE], ["buy", "\u25b2", BUY], ["sell", "\u25bc", SELL]]) {
      this.find("[data-for=price]").append(element("span", {}, element("b", { style: `color:${colour}` }, mark), ` ${name}`));
    }
  }

  bindControls() {
    const { times, data } = this, end = times.length - 1;
    const [from, to, span] = ["from", "to", "span"].map((name) => this.control(name));
    for (const input of [from, to]) {
      const type = data.unit === "day" ? "date" : "datetime-local";
      // With the data's own limits, a browser would rewrite a date while it is being typed.
      Object.assign(input, { type, max: this.iso(Date.UTC(9999, 11, 31)) });
      if (data.unit === "second") input.step = 1;
      // Half-typed dates come here too, so each counts against the range from before the typing.
      input.onfocus = () => (this.typing = { input, before: [times[this.first], times[this.last]] });
      input.onchange = () => {
        const time = input.valueAsNumber, [start, stop] = this.typing?.before ?? [times[this.first], times[this.last]];
        if (!(time > Date.UTC(1000, 0))) return;
        if (input === from) this.showTimes(time, time <= stop ? stop : Infinity);
        else this.showTimes(time >= start ? start : -Infinity, time);
      };
      input.onblur = () => { this.typing = null; this.showDates(); };
    }
    span.append?.(new Option("all"), ...data.spans.map(([name, start, stop]) =>
      new Option(`${name}, ${this.label(start)} to ${this.label(stop)}`)));
    span.onchange = () => this.showTimes(...(data.spans[span.selectedIndex - 1]?.slice(1) ?? [-Infinity, Infinity]));
    const move = (start, stop) => () => {
      const step = Math.max(Math.round((this.last - this.first) / 4), 1);
      const room = start === stop ? Math.min(Math.max(start * step, -this.first), end - this.last) : null;
      if (room !== null) this.show(this.first + room, this.last + room);
      else if (start < 0 || this.last - this.first > 2) this.show(this.first + start * step, this.last + stop * step);
    };
    const clicks = {
      whole: () => this.show(0, end), worst: () => this.show(...this.worstDrawdown(0, end).rows),
      in: move(1, -1), out: move(-2, 2), earlier: move(-2, -2), later: move(2, 2),
      previous: () => this.listFills(this.page - 1), next: () => this.listFills(this.page + 1),
    };
    for (const [name, action] of Object.entries(clicks)) this.control(name).onclick = action;
    this.control("worst").disabled = !this.worstDrawdown(0, end).depth;
    this.control("asset").append?.(...this.weights.map(({ name }) => new Option(name)));
    this.control("asset").onchange = () => { this.drawPrice(); this.listFills(0); };
    this.control("order").selectedIndex = Number(data.newestFirst);
    this.control("only").onchange = this.control("order").onchange = () => this.listFills(0);
  }

  worstDrawdown(first, last) {
    const own = this.equity[0].values;
    let peak = first, worst = { depth: 0, rows: [first, last] };
    for (let row = first; row <= last; row++) {
      if (own[row] >= own[peak]) peak = row;
      const depth = 1 - own[row] / own[peak];
      if (depth > worst.depth) worst = { depth, rows: [peak, row] };
    }
    return worst;
  }

  showTimes(start, stop) { this.show(bisect(this.times, start), bisect(this.times, stop + 1) - 1); }

  show(first, last) {
    const end = this.times.length - 1;
    this.last = Math.max(Math.min(last, end), 0);
    this.first = Math.min(Math.max(first, 0), this.last);
    this.render();
  }

  showDates() {
    const [start, stop] = [this.times[this.first], this.times[this.last]];
    for (const [name, time] of [["from", start], ["to", stop]]) {
      // Between two parts of a date, the input is for a moment not the active element.
      if (this.control(name) !== this.typing?.input) this.control(name).value = this.iso(time);
    }
    const span = this.control("span");
    if (span !== document.activeElement) {
      span.selectedIndex = 1 + this.data.spans.findIndex(([, a, b]) => a === start && b === stop);
    }
  }

  render() {
    const { first, last, times } = this;
    const base = this.base = first < last ? first : Math.max(first - 1, 0); // one bar shows its own return
    this.visible = this.fills.slice(bisect(this.fillTimes, times[first]), bisect(this.fillTimes, times[last] + 1));
    const returns = this.equity.slice(0, 2).map(({ name, values }) => `${name} ${change(values[last] / values[base] - 1)}`);
    this.find(".in-view").textContent = `In view: ${this.label(times[first])} to ${this.label(times[last])}. `
      + `Return: ${returns.join(", ")}. Max drawdown: ${percent(this.worstDrawdown(base, last).depth)}.`;
    this.showDates();
    this.drawEquity();
    const falls = this.drawdown.map((each, i) => this.line(each, ACCOUNT_COLOURS[i], i ? 1 : 1.8));
    falls[0].fill = "tozeroy";
    falls[0].fillcolor = "rgba(31,95,191,0.12)";
    this.chart("drawdown", falls, 190, { tickformat: ".2~%", hoverformat: ".2%" });
    if (this.has.costs) {
      const paid = this.line({ name: "costs", values: this.costs }, ACCOUNT_COLOURS[0], 1.8);
      this.chart("costs", [paid], 150, { hoverformat: ",.2f" });
    }
    if (this.has.weights) { this.drawExposure(); this.drawPrice(); this.listHoldings(); }
    if (this.has.many) this.drawWeights();
    this.listFills(0);
  }

  // Plotly reads a number on a date axis in the reader's time zone, and a string as it is.
  stamp(time) { return new Date(time).toISOString().slice(0, 23).replace("T", " "); }

  get x() {
    this.stamps ??= Array.from(this.times, (time) => this.stamp(time));
    return this.inView(this.stamps);
  }

  line({ name, values }, color, width) {
    return { x: this.x, y: this.inView(values), name: plain(name), mode: this.first < this.last ? "lines" : "markers", line: { color, width } };
  }

  async chart(name, traces, height, yaxis, more = {}, below = 38) {
    const node = this.find(`[data-chart=${name}]`);
    const margin = this.first < this.last ? 0 : { day: DAY, minute: 6e4, second: 1e3 }[this.data.unit] / 2;
    const [start, stop] = [this.times[this.first] - margin, this.times[this.last] + margin];
    const room = Math.max(90, ...this.data.spans.map(([text]) => 6 * text.length + 12));
    const spans = this.data.spans.map(([text, a, b], i) => ({ text, i, since: a, a: Math.max(a, start), b: Math.min(b, stop) }))
      .filter(({ a, b }) => a < b);
    const stride = Math.ceil(spans.length / Math.max(Math.floor((node.clientWidth - 70) / room), 1));
    const labelled = spans.filter(({ a, b }, i) => i % stride === 0 && (stride > 1 || (b - a) * spans.length > (stop - start) / 2));
    const time = { day: "", minute: " %H:%M", second: " %H:%M:%S" }[this.data.unit];
    const isSparse = this.data.unit === "day" && stop - start < 12 * DAY;
    await draw(node, traces, {
      height: height + (spans.length ? 24 : 0), hovermode: "x unified", dragmode: "zoom",
      hoverlabel: { namelength: -1 },
      margin: { l: 68, r: 16, t: spans.length ? 32 : 8, b: below },
      xaxis: {
        type: "date", range: [this.stamp(start), this.stamp(stop)], hoverformat: `%Y-%m-%d${time}`, automargin: false,
        tickangle: 0, nticks: Math.floor(node.clientWidth / (this.data.breaks.length ? 120 : 80)) + 1, ...(isSparse && { dtick: DAY * Math.ceil((stop - start) / DAY / 5) }),
        rangebreaks: this.data.breaks.filter(([a, b]) => b > start && a < stop).map((ends) => ({ bounds: ends.map(this.stamp) })),
      },
      yaxis: { fixedrange: true, automargin: false, ...yaxis },
      shapes: spans.map(({ a, b, i }) => ({
        type: "rect", x0: this.stamp(a), x1: this.stamp(b), yref: "paper", y0: 0, y1: 1, layer: "above",
        line: { width: 0 }, fillcolor: `rgba(90,90,90,${i % 2 ? 0.09 : 0})`,
      })),
      annotations: labelled.map(({ text, a, since }) => ({
        text: `${plain(text)}<br>${this.iso(since).slice(0, 10)}`, x: this.stamp(a), yref: "paper", y: 1, align: "left",
        xanchor: "left", yanchor: "bottom", showarrow: false, font: { size: 10, color: "#565c66" },
      })),
      ...more,
    });
    if (node.isBound) return;
    node.isBound = true;
    const parse = (text) => {
      const [day, clock = "00"] = text.split(" "), [h, m = 0, s = 0] = clock.split(":");
      return Date.parse(day) + 1000 * (3600 * h + 60 * m + Number(s));
    };
    node.on("plotly_relayout", (event) => {
      if (event["xaxis.range[0]"]) this.showTimes(parse(event["xaxis.range[0]"]), parse(event["xaxis.range[1]"]));
    });
    node.on("plotly_doubleclick", () => this.show(0, this.times.length - 1));
  }

  drawEquity() {
    const accounts = this.equity.map((each, i) => ({
      ...this.line(each, ACCOUNT_COLOURS[i % ACCOUNT_COLOURS.length], [2.2, 1.6][i] ?? 0.9), zorder: i ? 0 : 1,
    })).filter((_, i) => !this.hidden.has(i));
    const seeds = this.seeds.map((each) => ({ ...this.line(each, "#b5cae9", 1), hoverinfo: "skip" }));
    const [low, high] = [Math.min, Math.max].map((pick) => pick(...accounts.map(({ y }) => y.reduce((a, b) => pick(a, b)))));
    const type = low > 0 && high > 20 * low ? "log" : "linear";
    this.chart("equity", [...seeds, ...accounts], 340, { type, hoverformat: ",.0f", minorloglabels: "complete" });
  }

  // A band for each asset, or for each side if the assets are too many to tell apart by colour.
  exposures() {
    if (!this.has.many) return this.weights.map((each, i) => ({ ...each, colour: ASSET_COLOURS[i] }));
    const sides = [{ name: "long", values: this.long, colour: "#7fa6dc" }, { name: "short", values: this.short, colour: "#e0968e" }];
    return sides.filter(({ values }) => values.some((value) => value));
  }

  drawExposure() {
    const traces = this.exposures().flatMap(({ name, values, colour }) => {
      const own = this.inView(values), sides = [Math.max, Math.min];
      return sides.map((side, i) => ({
        x: this.x, y: own.map((value) => side(value, 0)), customdata: own, name: plain(name), stackgroup: `side${i}`,
        mode: this.first < this.last ? "lines" : "markers", line: { width: 0, color: colour }, fillcolor: colour,
        ...(i ? { hoverinfo: "skip" } : { hovertemplate: "%{customdata:.2%}" }),
      })).filter(({ y }, i) => !i || y.some((value) => value));
    });
    this.chart("exposure", traces, this.has.many ? 170 : 260, { tickformat: ".2~%" });
  }

  drawWeights() {
    const z = this.weights.map(({ values }) => Array.from(this.inView(values)));
    const sizes = Float32Array.from(z.flat(), Math.abs).filter((size) => size).sort();
    const most = sizes[Math.floor(0.99 * sizes.length)] || 1, names = this.weights.map(({ name }) => plain(name));
    const hasShorts = this.short.some((value) => value), blue = [1, "#123f85"];
    const short = (name) => plain(name.length > 9 ? `${name.slice(0, 8)}\u2026` : name);
    const map = {
      type: "heatmap", x: this.x, y: names, z, zmin: hasShorts ? -most : 0, zmax: most,
      colorscale: hasShorts ? [[0, "#a52a1d"], [0.5, "#fff"], blue] : [[0, "#fff"], blue],
      colorbar: { orientation: "h", y: 0, yref: "container", yanchor: "bottom", len: 260, lenmode: "pixels", thickness: 8, tickformat: ".2~%", nticks: 5, outlinewidth: 0 },
      hovertemplate: "%{x}<br>%{y}: %{z:.2%}<extra></extra>",
    };
    const yaxis = { type: "category", autorange: "reversed", tickvals: names, ticktext: this.weights.map(({ name }) => short(name)), tickfont: { size: 11 }, showgrid: false };
    this.chart("weights", [map], 100 + 15 * names.length, yaxis, { hovermode: "closest" }, 78);
  }

  drawPrice() {
    const price = this.prices[this.asset], own = this.visible.filter(({ asset }) => asset === price.name);
    const marked = [...own].sort((a, b) => b.size - a.size).slice(0, MAX_MARKS);
    const marks = [["buy", 1, "triangle-up", BUY], ["sell", -1, "triangle-down", SELL]].map(([name, sign, symbol, color]) => {
      const side = marked.filter(({ quantity }) => sign * quantity > 0);
      return {
        name, mode: "markers", x: side.map(({ time }) => this.stamp(time)), y: side.map((fill) => fill.price), cliponaxis: false,
        marker: { symbol, color, line: { width: 0 }, size: side.map(({ size }) => 4 + 9 * Math.sqrt(size / marked[0].size)) },
        text: side.map((f) => `${name} ${amount(Math.abs(f.quantity))} at ${amount(f.price)}<br>cost ${money(f.cost)}, ${plain(f.reason)}`),
        hovertemplate: "%{x}<br>%{text}<extra></extra>",
      };
    });
    const line = { ...this.line(price, CLOSE, 1.2), hovertemplate: "%{x}<br>close %{y:,.6~g}<extra></extra>" };
    const some = marked.length < own.length ? `The ${count(MAX_MARKS)} largest of its ${count(own.length)} fills in view are marked. Zoom in for the others.` : `Its fills in view: ${count(own.length)}.`;
    this.find(".marked").textContent = line.y.some(Number.isFinite) ? some : `${price.name} has no price in view.`;
    this.chart("price", [line, ...marks], 280, {}, { hovermode: "closest" });
  }

  listHoldings() {
    const { last } = this, fills = new Map();
    for (const { asset } of this.visible) fills.set(asset, (fills.get(asset) ?? 0) + 1);
    const rows = this.weights.map(({ name, values }, i) => {
      const own = this.inView(values), prices = this.prices[i].values.slice(this.base, last + 1).filter(Number.isFinite);
      const [low, high] = [Math.min, Math.max].map((pick) => own.reduce((a, b) => pick(a, b)));
      const value = values[last] * this.equity[0].values[last];
      const cells = [amount(this.units[i].values[last]), amount(value), share(values[last]), share(low), share(high)];
      return { held: Math.abs(value), size: Math.max(high, -low), name, cells: [...cells, change(prices.at(-1) / prices[0] - 1), count(fills.get(name) ?? 0)] };
    }).filter(({ size, name }) => size || fills.has(name)).sort((a, b) => b.held - a.held || b.size - a.size);
    this.find(".held-on").textContent = `Holdings at the close of ${this.label(this.times[last])}`;
    const headings = ["Asset", "Units", "Value", "Weight", "Lowest weight", "Highest weight", "Price change", "Fills"];
    const equity = this.equity[0].values[last], net = this.long[last] + this.short[last];
    this.find(".equity-on").textContent = `Equity was ${amount(equity)}, and the positions' net value ${amount(net * equity)}.`;
    fillTable(this.find(".holdings"), headings, rows.map(({ name, cells }) => [name, ...cells]));
  }

  listFills(page) {
    if (!this.has.fills) return;
    const chosen = this.control("only").checked && this.weights[this.asset].name;
    const fills = this.visible.filter(({ asset }) => chosen === false || asset === chosen);
    const order = this.control("order").selectedIndex;
    if (order) fills.sort(order === 1 ? (a, b) => b.time - a.time : (a, b) => b.size - a.size);
    this.page = Math.max(Math.min(page, Math.ceil(fills.length / PAGE_ROWS) - 1), 0);
    const start = this.page * PAGE_ROWS, shown = fills.slice(start, start + PAGE_ROWS);
    const thinned = this.fills.length < this.data.fills.total ? " that the page holds" : "";
    this.find(".fill-count").textContent = fills.length
      ? `Fills ${count(start + 1)} to ${count(start + shown.length)} of the ${count(fills.length)} in view${thinned}.` : `No fills in view${thinned}.`;
    fillTable(this.find("table.fills"), ["Time", "Asset", "Buy (+) or sell", "Price", "Cost", "Note"], shown.map((f) => [
      this.label(f.time), f.asset, signed(f.quantity), amount(f.price), money(f.cost), f.reason,
    ]));
  }
}

for (const root of document.querySelectorAll(".timeline")) new Timeline(root);
