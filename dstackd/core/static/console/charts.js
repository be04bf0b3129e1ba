// Draws each `.plot` from the JSON in it, also those that come later, and again when the theme changes.
(() => {
  const PALETTE = ["#6366f1", "#14b8a6", "#f59e0b", "#ec4899", "#0ea5e9", "#84cc16", "#a855f7", "#f97316"];
  const [SECOND, MINUTE, HOUR, DAY] = [1e3, 6e4, 36e5, 864e5];
  const STEPS = [10 * SECOND, MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, DAY, 2 * DAY, 7 * DAY];
  const MOST_TICKS = 6;
  const drawn = new Map();

  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const utc = (time, from, to) => new Date(time).toISOString().slice(from, to).replace("T", " ");

  function amount(value, unit) {
    const number = value.toLocaleString("en-US", { maximumFractionDigits: 2 });
    return unit === "$" ? `$${number}` : `${number} ${unit}`.trim();
  }

  function timeAxis(times) {
    const [min, max] = [times[0], times.at(-1)];
    const step = STEPS.find((it) => (max - min) / it <= MOST_TICKS) ?? 30 * DAY;
    const afterBuildTicks = (axis) => {
      axis.ticks = [];
      for (let value = Math.ceil(min / step) * step; value <= max; value += step) axis.ticks.push({ value });
    };
    const callback = (time) => (step >= DAY ? utc(time, 5, 10) : utc(time, 11, step < MINUTE ? 19 : 16));
    return { type: "linear", min, max, afterBuildTicks, ticks: { callback, maxRotation: 0 } };
  }

  function dataset({ label, values, tone }, index, { along, is_stacked }, isTimed) {
    const borderColor = tone ? colour(tone) : PALETTE[index % PALETTE.length];
    const isAlone = ({ dataIndex: at }) => values[at - 1] == null && values[at + 1] == null;
    return {
      label,
      data: isTimed ? values.map((y, at) => ({ x: along[at], y })) : values,
      borderColor,
      backgroundColor: borderColor + (isTimed ? "40" : "cc"),
      borderWidth: isTimed ? 1.5 : 0,
      pointRadius: (point) => (isAlone(point) ? 2 : 0),
      maxBarThickness: 56,
      fill: is_stacked && (index ? "-1" : "origin"),
    };
  }

  function draw(plot) {
    const chart = JSON.parse(plot.querySelector("script").textContent);
    const isTimed = typeof chart.along[0] === "number";
    const label = (item) => `${item.dataset.label}: ${amount(item.parsed.y, chart.unit)}`;
    const title = ([item]) => (isTimed ? `${utc(item.parsed.x, 0, 19)} UTC` : item.label);
    const x = { ...(isTimed && timeAxis(chart.along)), stacked: !isTimed && chart.is_stacked, grid: { display: false } };
    const y = {
      beginAtZero: true,
      suggestedMax: chart.highest ?? undefined,
      stacked: chart.is_stacked,
      border: { display: false },
      grid: { color: `${colour("quiet")}26` },
      ticks: { maxTicksLimit: 5, callback: (value) => amount(value, chart.unit) },
    };
    Chart.defaults.font.family = getComputedStyle(plot).fontFamily;
    Chart.defaults.color = colour("quiet");
    return new Chart(plot.querySelector("canvas"), {
      type: isTimed ? "line" : "bar",
      data: {
        labels: isTimed ? undefined : chart.along,
        datasets: chart.series.map((series, index) => dataset(series, index, chart, isTimed)),
      },
      options: {
        animation: false,
        maintainAspectRatio: false,
        interaction: { mode: "index", intersect: false },
        scales: { x, y },
        plugins: {
          legend: { display: chart.series.length > 1, position: "bottom", labels: { boxWidth: 10, boxHeight: 10 } },
          tooltip: { callbacks: { label, title } },
        },
      },
    });
  }

  function refresh({ isRestyled = false } = {}) {
    for (const [plot, chart] of drawn) {
      if (isRestyled || !plot.isConnected) {
        chart.destroy();
        drawn.delete(plot);
      }
    }
    for (const plot of document.querySelectorAll(".plot")) if (!drawn.has(plot)) drawn.set(plot, draw(plot));
  }

  addEventListener("DOMContentLoaded", () => {
    refresh();
    new MutationObserver(() => refresh()).observe(document.body, { childList: true, subtree: true });
    new MutationObserver(() => refresh({ isRestyled: true })).observe(document.documentElement, {
      attributeFilter: ["class"],
    });
  });
})();
