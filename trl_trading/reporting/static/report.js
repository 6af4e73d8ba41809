// What every page needs: drawing a Plotly figure, buttons beside code, and printing.
"use strict";

const AXIS = { gridcolor: "#e9ebee", zerolinecolor: "#c3c8cf", automargin: true };
const dataAfter = (node) => JSON.parse(node.nextElementSibling.textContent);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

async function draw(node, data, layout) {
  const width = node.clientWidth, height = layout.height ?? 300;
  await Plotly.react(node, data, {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1c2026" },
    margin: { l: 10, r: 10, t: 10, b: 10 },
    legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
    template: { layout: { xaxis: AXIS, yaxis: AXIS } },
    showlegend: false, hovermode: "closest", dragmode: false,
    ...layout, width, height,
  }, { displayModeBar: node.matches(".chart") && "hover", modeBarButtons: [["toImage"]], displaylogo: false,
    toImageButtonOptions: { format: "svg" }, showTips: false, doubleClick: false, showAxisDragHandles: false });
  node.style.setProperty("--width", `${width}px`);
  node.style.setProperty("--ratio", `${width} / ${height}`);
  for (const svg of node.querySelectorAll(".main-svg")) {
    svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  }
}

// Calls `redraw` now, and whenever the page's width on a screen changes.
function keepDrawn(redraw) {
  let width = null;
  const main = document.querySelector("main");
  const check = () => {
    if (main.clientWidth === width || (width !== null && matchMedia("print").matches)) return;
    width = main.clientWidth;
    redraw();
  };
  addEventListener("resize", check);
  check();
}

for (const node of document.querySelectorAll(".chart")) {
  // Plotly never sees a touch, so a swipe scrolls the page. A tap still arrives as a mouse event.
  node.addEventListener("touchstart", (e) => e.stopPropagation(), { capture: true, passive: true });
  if (node.dataset.chart) continue;
  const { data, layout } = dataAfter(node);
  keepDrawn(() => draw(node, data, structuredClone(layout)));
}

for (const code of document.querySelectorAll(".code")) {
  const text = code.querySelector("pre"), file = code.dataset.file;
  const button = element("button", { textContent: file ? `Save ${file}` : "Copy" });
  button.onclick = () => {
    if (file) {
      const href = URL.createObjectURL(new Blob([text.textContent]));
      return element("a", { href, download: file }).click();
    }
    getSelection().selectAllChildren(text);
    navigator.clipboard?.writeText(text.textContent).then(() => (button.textContent = "Copied"), () => {});
  };
  code.append(button);
}

for (const box of document.querySelectorAll(".wide")) {
  const table = box.querySelector("table");
  const sign = element("p", { className: "hint more", hidden: true }, "Scroll sideways for more columns \u2192");
  box.before(sign);
  const watcher = new ResizeObserver(() => requestAnimationFrame(() => (sign.hidden = box.scrollWidth <= box.clientWidth + 1)));
  for (const node of [box, table]) watcher.observe(node);
}

for (const time of document.querySelectorAll("time")) {
  const hours = Math.round((Date.parse(time.dateTime) - Date.now()) / 36e5);
  const age = hours > -48 ? [hours, "hour"] : [Math.round(hours / 24), "day"];
  if (hours < 0) time.after(`, ${new Intl.RelativeTimeFormat("en").format(...age)}`);
}

addEventListener("beforeprint", () => {
  const folded = [...document.querySelectorAll("details:not([open])")];
  folded.forEach((each) => (each.open = true));
  addEventListener("afterprint", () => folded.forEach((each) => (each.open = false)), { once: true });
});
