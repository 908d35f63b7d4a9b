// Runs in optuna-dashboard's page, before that starts.
"use strict";

(() => {
  const studies = new Map();
  const shownStudy = () => studies.get(location.pathname.match(/\/studies\/(\d+)/)?.[1]);

  const plainFetch = window.fetch;
  window.fetch = async (...request) => {
    const response = await plainFetch(...request);
    // The page parses every answer as JSON, and takes an empty one for a failure.
    if (response.status === 204) return Response.json({});
    const id = new URL(response.url).pathname.match(/^\/api\/studies\/(\d+)$/)?.[1];
    if (!id || !response.ok) return response;
    const detail = await response.json();
    remember(id, detail);
    return Response.json(withOurFront(id, detail));
  };

  // The page asks only for trials that it has not seen, so it would never learn that new limits judge the old ones.
  let isStale = false;
  function remember(id, { user_attrs: attributes }) {
    const now = Object.fromEntries(attributes.map(({ key, value }) => [key, value]));
    isStale ||= studies.has(id) && studies.get(id)["judged by"] !== now["judged by"];
    studies.set(id, now);
    refresh();
  }

  // The server's best trials take no notice of the limits.
  const seenTrials = new Map();
  function withOurFront(id, detail) {
    for (const trial of detail.trials) seenTrials.set(`${id}/${trial.number}`, trial);
    const front = studies.get(id).front;
    if (front === undefined) return detail;
    const numbers = front.match(/\d+/g) ?? [];
    return { ...detail, best_trials: numbers.flatMap((number) => seenTrials.get(`${id}/${number}`) ?? []) };
  }

  function refresh() {
    const isEditing = document.querySelector("textarea, [role=dialog]");
    if (isStale && !isEditing) {
      isStale = false;
      location.reload();
    }
    markFront();
  }

  // Feasible trials are coloured by their numbers, on scales that end in the grey of the infeasible ones.
  const MARKS = { "Best Trial": "front", "Feasible Trial": "feasible", Trial: "feasible" };

  function markFront() {
    const plot = document.getElementById("graph-pareto-front");
    if (!plot) return;
    const study = shownStudy() ?? {}, winner = study["verdict's trial"];
    for (const trace of plot.querySelectorAll(".scatterlayer .trace")) {
      const kind = trace.__data__?.[0]?.trace?.hovertemplate?.match(/<extra>(.*)<\/extra>/)?.[1];
      for (const point of trace.querySelectorAll(".point")) {
        const number = String(point.__data__?.tx).match(/"number":\s*(\d+)/)?.[1];
        point.dataset.mark = winner && number === winner ? "verdict" : (MARKS[kind] ?? "");
      }
    }
    const green = plot.querySelector("[data-mark=verdict]") ? `Green: the verdict, trial ${winner}. ` : "";
    const legend = `${green}Red outline: the front. Blue outline: other feasible trials. No outline: infeasible.`;
    writeUnder(plot, "autotune-legend", plot.querySelector("[data-mark]") ? legend : "");
    for (const key of ["ending", "verdict", "command", "caveats", "confirm with"]) {
      writeUnder(plot, `autotune-${key.split(" ")[0]}`, study[key] ?? "");
    }
  }

  function writeUnder(plot, id, text) {
    const line = document.getElementById(id) ?? plot.parentElement.appendChild(document.createElement("p"));
    if (line.id !== id || line.textContent !== text) Object.assign(line, { id, textContent: text });
  }

  // Plotly reuses its points, so only their styles show that it has drawn again.
  let isDue = false;
  new MutationObserver(() => {
    if (isDue) return;
    isDue = true;
    setTimeout(() => {
      isDue = false;
      refresh();
    }, 50);
  }).observe(document.documentElement, { childList: true, subtree: true, attributeFilter: ["style"] });
})();
