// A job's samples, as one plot for each measure and one line for each member of each attempt.

import { h } from "./dom.js";
import { isFinished, section } from "./parts.js";
import { lineStyle, plot } from "./plot.js";

const MEASURES = [
  { title: "Progress", unit: "%", of: (sample) => sample.progress && sample.progress * 100 },
  { title: "GPU use", unit: "%", most: 100, of: (sample) => sample.gpu_percent },
  { title: "CPU use", unit: "cores", of: (sample) => sample.cores },
  { title: "GPU memory", unit: "GiB", of: (sample) => sample.gpu_memory_mib && sample.gpu_memory_mib / 1024 },
];

export function usePlots(live, path, currentJob) {
  let [series, missing, pointer] = [[], [], null];
  live.every(4000, async () => {
    const last = isFinished(currentJob());
    const answer = await live.get(`${path}/samples`);
    [series, missing] = [seriesOf(answer.samples), answer.missing];
    return !last;
  });

  function point(fraction) {
    pointer = fraction;
    live.paint();
  }

  return () => {
    if (!currentJob().attempts.length) return null;
    const span = [
      Math.min(...series.map(({ samples }) => samples[0].time)),
      Math.max(...series.map(({ samples }) => samples.at(-1).time)),
    ];
    const plots = MEASURES.map((measure) => {
      const lines = series.map(({ samples }) => samples.map((sample) => [sample.time, measure.of(sample)]));
      const measured = lines.some((line) => line.some(([, value]) => value !== null));
      return measured && plot(measure, lines, span, pointer, point);
    });
    return section("Use over time", [
      plots.some(Boolean) ? h("div.plots", plots) : h("p.quiet", "No samples."),
      series.length > 1 && h("ul.legend", series.map(key)),
      missing.length > 0 && h("p.quiet", `Samples are missing from ${missing.join(", ")}.`),
    ]);
  };
}

function seriesOf(samples) {
  const gang = samples.some((sample) => sample.member > 0);
  const found = new Map();
  for (const sample of samples) {
    const label = `Attempt ${sample.attempt}${gang ? `, member ${sample.member}` : ""}`;
    if (!found.has(label)) found.set(label, { label, samples: [] });
    found.get(label).samples.push({ ...sample, time: Date.parse(sample.at) });
  }
  return [...found.values()];
}

function key({ label }, index) {
  return h(
    "li",
    h("svg", { "aria-hidden": "true" }, h("path.line", { d: "M0 5H28", ...lineStyle(index) })),
    label,
  );
}
