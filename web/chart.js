// Draws a run's wall time as a bar of numbered stages, with a table below. Fill patterns carry the meaning, not colour.
import { element } from "./elements.js";

const FILLS = { "sped up": "onediff-full", "partly sped up": "onediff-half", "not sped up": "onediff-empty" };
const BUILDING = "onediff-building";
const LEGEND = [
  [FILLS["sped up"], "Sped up"],
  [FILLS["partly sped up"], "Partly sped up"],
  [FILLS["not sped up"], "Not sped up"],
  [BUILDING, "OneDiff building"],
];

const swatch = (fill) => element("span", { className: `onediff-swatch ${fill}` });

function sized(node, seconds, total) {
  node.style.width = `${total ? (100 * seconds) / total : 0}%`;
  return node;
}

function segment({ row, seconds, build_seconds, verdict }, total, rows) {
  const fill = element(
    "div",
    { className: `onediff-fill ${FILLS[verdict]}` },
    ...(build_seconds ? [sized(element("div", { className: BUILDING }), build_seconds, seconds)] : []),
  );
  const number = element("span", {}, row + 1);
  return sized(element("div", { className: "onediff-segment", title: rows[row].label }, fill, number), seconds, total);
}

function bar({ name, seconds, time, segments }, longest, rows) {
  const parts = segments.map((each) => segment(each, seconds, rows));
  return [
    element("p", { className: "onediff-bar-name" }, `${name}: ${time}`),
    sized(element("div", { className: "onediff-bar", ariaHidden: "true" }, ...parts), seconds, longest),
  ];
}

function tableRow({ label, verdict, building, times }, index) {
  const remarks = [verdict !== "not sped up" && verdict, building && `${building} building`].filter(Boolean);
  const name = element("th", { scope: "row" }, label);
  if (remarks.length) name.append(element("small", {}, remarks.join(", ")));
  const cell = (text) => element("td", {}, text);
  return element("tr", {}, cell(index + 1), name, ...times.map(cell));
}

export function chartElements(chart) {
  if (!chart) return [];
  const { bars, rows } = chart;
  const longest = Math.max(...bars.map(({ seconds }) => seconds));
  const segments = bars.flatMap((each) => each.segments);
  const used = new Set(segments.flatMap(({ verdict, build_seconds }) => [FILLS[verdict], build_seconds && BUILDING]));
  const legend = LEGEND.filter(([fill]) => used.has(fill)).map(([fill, text]) => element("li", {}, swatch(fill), text));
  const names = ["", "", ...bars.map(({ name }) => name)].map((name) => element("th", { scope: "col" }, name));
  const head = bars.length > 1 ? [element("tr", {}, ...names)] : [];
  return [
    element(
      "figure",
      { className: "onediff-chart" },
      ...bars.flatMap((each) => bar(each, longest, rows)),
      element("ul", {}, ...legend),
      element("table", {}, ...head, ...rows.map(tableRow)),
    ),
  ];
}
