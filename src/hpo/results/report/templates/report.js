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
function sortBy(heading, descends) {
  const table = heading.closest("table");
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
  heading.onclick = () =>
    sortBy(heading, heading.ariaSort ? heading.ariaSort === "ascending" : heading.dataset.first === "descending");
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

// The page of a running sweep reloads itself. The reader's place travels in the history entry, which needs no storage.
const all = (selector) => [...document.querySelectorAll(selector)];
const nameOf = (element) => `${element.closest("section")?.id} ${element.textContent}`;
function reloadInPlace() {
  // Sections come and grow as the sweep goes on, so the place is measured from the one that the reader is in.
  const section = all("body > [id]").findLast((each) => !each.hidden && each.offsetTop <= scrollY);
  const table = document.querySelector("#leaderboard .scroll");
  history.scrollRestoration = "manual";
  history.replaceState({
    sorted: Object.fromEntries(all("th[aria-sort]").map((heading) => [nameOf(heading), heading.ariaSort])),
    opened: all("details[open] > summary").map(nameOf),
    table: [table.scrollLeft, table.scrollTop],
    section: section?.id,
    offset: scrollY - (section?.offsetTop ?? 0),
  }, "");
  location.reload();
}
const written = document.getElementById("written");
if (written) {
  const [at, pause] = [new Date(written.dateTime), 1000 * Math.max(written.dataset.next, 10)];
  written.textContent = at.toLocaleString();
  document.getElementById("outdated").hidden = Date.now() - at < 60000 + 4 * pause;
  setInterval(() => document.hidden || String(getSelection()) || reloadInPlace(), pause);
}
const place = history.state;
if (place) {
  for (const heading of all(".sortable th")) {
    if (place.sorted[nameOf(heading)]) sortBy(heading, place.sorted[nameOf(heading)] === "descending");
  }
  for (const summary of all("summary")) summary.parentElement.open = place.opened.includes(nameOf(summary));
  document.querySelector("#leaderboard .scroll").scrollTo(...place.table);
  const section = document.getElementById(place.section);
  scrollTo(0, (section?.offsetTop ?? 0) + place.offset);
  history.replaceState(null, "");
}
