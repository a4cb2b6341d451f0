const axis = { gridcolor: "#edf0f5", linecolor: "#d5dae3", zeroline: false, automargin: true, title: { standoff: 8 } };
const template = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#5b6577" },
    margin: { l: 50, r: 14, t: 8, b: 42 },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { align: "left", bgcolor: "#1b2333", bordercolor: "#1b2333", font: { color: "#fff" } },
    xaxis: axis,
    yaxis: axis,
  },
};
// On a phone, a swipe across a chart scrolls the page.
const dragmode = matchMedia("(any-pointer: coarse), (max-width: 700px)").matches ? false : "zoom";
for (const chart of document.querySelectorAll(".chart")) {
  const { data, layout } = JSON.parse(chart.firstElementChild.textContent);
  Plotly.newPlot(chart, data, { ...layout, template, dragmode }, { responsive: true, displayModeBar: false });
}

// Numbers are sorted by value and the rest as text. Empty cells come last in both directions.
function sortBy(heading) {
  const table = heading.closest("table");
  const descends = heading.ariaSort ? heading.ariaSort === "ascending" : heading.dataset.first === "descending";
  const sign = descends ? -1 : 1;
  const keyed = [...table.tBodies[0].rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: cell.dataset.value ?? cell.textContent.trim() };
  });
  keyed.sort(({ key: a }, { key: b }) => {
    if (!a || !b) return !a - !b;
    return sign * (isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  });
  table.tBodies[0].append(...keyed.map(({ row }) => row));
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  table.parentElement.scrollTop = 0;
}
for (const heading of document.querySelectorAll(".sortable th")) {
  const button = document.createElement("button");
  button.append(...heading.childNodes);
  heading.append(button);
  heading.onclick = () => sortBy(heading);
}

// Many browsers show no scroll bar until one scrolls, so a table that does not fit says so.
for (const box of document.querySelectorAll(".scroll, .wide")) {
  const hint = Object.assign(document.createElement("small"), { className: "scroll-hint" });
  const both = document.createElement("div");
  box.replaceWith(both);
  both.append(box, hint);
  new ResizeObserver(() => {
    const down = box.scrollHeight > box.clientHeight + 1 && `down for all ${box.querySelector("tbody").rows.length} rows`;
    const sideways = box.scrollWidth > box.clientWidth + 1 && "sideways for more columns";
    hint.textContent = down || sideways ? `Scroll the table ${[down, sideways].filter(Boolean).join(", and ")}.` : "";
  }).observe(box);
}
