// Line charts of the last few minutes. The broker keeps no history, so they hold what this tab has seen.

import { h, svg } from "./dom.js";
import { compact } from "./format.js";
import { card } from "./widgets.js";

const WINDOWS_MS = [30_000, 60_000, 120_000, 300_000];
const [WIDTH, HEIGHT] = [600, 160];

/**
 * A round number at or above `value`, whose half is round too.
 * @param {number} value
 */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 2)));
  return ([2, 4, 6, 8].find((step) => step * power >= value) ?? 10) * power;
}

export class Chart {
  /** @type {{ at: number, values: number[] }[]} */
  #samples = [];

  /**
   * @param {string} title
   * @param {string[]} names
   * @param {string} [unit]
   */
  constructor(title, names, unit = "") {
    this.title = title;
    this.names = names;
    this.unit = unit;
  }

  /** @param {number[]} values */
  add(values) {
    const at = performance.now();
    this.#samples = [...this.#samples.filter((sample) => at - sample.at <= Math.max(...WINDOWS_MS)), { at, values }];
  }

  draw() {
    const [samples, last] = [this.#samples, this.#samples.at(-1)];
    const age = last ? last.at - samples[0].at : 0;
    const windowMs = WINDOWS_MS.find((ms) => ms >= age) ?? age;
    const top = ceiling(Math.max(0, ...samples.flatMap((sample) => sample.values)));
    /** @param {number} at */
    const x = (at) => (WIDTH * (1 - ((last?.at ?? at) - at) / windowMs)).toFixed(1);
    const lines = this.names.map((_, series) => {
      const points = samples.map(({ at, values }) => `${x(at)},${(HEIGHT * (1 - values[series] / top)).toFixed(1)}`);
      const area = last && `M${x(samples[0].at)},${HEIGHT} ${points.join(" ")} ${WIDTH},${HEIGHT}z`;
      return svg(
        "g",
        { class: `series-${series}` },
        svg("path", { d: area }),
        svg("polyline", { points: points.join(" ") }),
      );
    });
    /** @param {number[]} values */
    const spell = (values) =>
      this.names.map((name, series) => `${name}: ${compact(values[series])}${this.unit}`).join("\n");
    // Each sample has the strip that leads up to it, and the browser shows the strip's title.
    const strips = samples.slice(1).map(({ at, values }, before) => {
      const from = x(samples[before].at);
      return svg(
        "rect",
        { x: from, width: Number(x(at)) - Number(from), height: HEIGHT },
        svg("title", {}, spell(values)),
      );
    });
    const grid = svg("path", { class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0,${y}H${WIDTH}`).join("") });
    const size = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
    const plot = svg(
      "svg",
      { ...size, role: "img", "aria-label": last ? spell(last.values) : "No figures yet" },
      grid,
      lines.reverse(),
      strips,
    );
    const legend = this.names.map((name, series) =>
      h("span", `legend series-${series}`, name, h("b", "", last ? compact(last.values[series]) + this.unit : "–")),
    );
    const start = windowMs < 60_000 ? `${windowMs / 1000} s ago` : `${windowMs / 60_000} min ago`;
    return card(
      this.title,
      legend,
      h(
        "div",
        "chart",
        h(
          "div",
          "y-axis",
          [top, top / 2, 0].map((value) => h("span", "", compact(value))),
        ),
        plot,
        h("div", "x-axis", h("span", "", start), h("span", "", "now")),
      ),
    );
  }
}

/** Turns counters into rates. */
export class Rates {
  /** @type {{ at: number, counts: Map<string, number[]> } | undefined} */
  #last;

  /**
   * The sum over sources of each counter's rise per second, or `null` if it is too soon to tell. A source that comes or
   * goes, as a node does, makes no jump.
   * @param {Map<string, number[]>} counts
   */
  observe(counts) {
    const [last, at] = [this.#last, performance.now()];
    if (last && at - last.at < 500) return null;
    this.#last = { at, counts };
    if (!last) return null;
    /** @type {number[]} */
    const rates = [];
    for (const [source, now] of counts) {
      const before = last.counts.get(source) ?? now;
      now.forEach((count, place) => {
        rates[place] = (rates[place] ?? 0) + (Math.max(0, count - before[place]) * 1000) / (at - last.at);
      });
    }
    return rates.length > 0 ? rates : null;
  }
}
