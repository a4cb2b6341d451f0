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
for (const chart of document.querySelectorAll(".chart")) {
  const { data, layout } = JSON.parse(chart.firstElementChild.textContent);
  Plotly.newPlot(chart, data, { ...layout, template }, { responsive: true, displayModeBar: false });
}
