"use strict";

const plots = [...document.querySelectorAll(".plot")];
for (const plot of plots) {
  const { data, layout } = JSON.parse(plot.firstElementChild.textContent);
  // On a touch screen, a drag has to scroll the page.
  layout.dragmode = matchMedia("(pointer: coarse)").matches ? false : "zoom";
  Plotly.newPlot(plot, data, layout, {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["toImage", "resetScale2d"]],
    toImageButtonOptions: { filename: plot.getAttribute("aria-label"), scale: 2 },
  });
}

// Plotly follows the window, not the paper. This width fits both A4 and Letter.
const PAPER_WIDTH = 680;
addEventListener("beforeprint", () => plots.forEach((plot) => Plotly.relayout(plot, { width: PAPER_WIDTH })));
addEventListener("afterprint", () =>
  plots.forEach((plot) => Plotly.relayout(plot, { width: null, height: null, autosize: true })));

async function copy({ target: button }) {
  const command = document.getElementById(button.dataset.copies);
  let copied = true;
  try {
    await navigator.clipboard.writeText(command.textContent);
  } catch {
    // Pages served over plain HTTP have no clipboard API.
    getSelection().selectAllChildren(command);
    copied = document.execCommand("copy");
  }
  button.textContent = copied ? "Copied" : "Press Ctrl-C";
  setTimeout(() => (button.textContent = "Copy"), 3000);
}
for (const button of document.querySelectorAll("[data-copies]")) button.addEventListener("click", copy);
