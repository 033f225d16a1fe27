// Builds the page's elements. Strings always go in as text, because titles and errors come from users and packs.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const lineElements = (lines) =>
  lines.map(({ text, tone }) => element("p", { className: `onediff-${tone}` }, text));

// Returns the line for a run in progress. Any lines after it describe the previous run.
export function progressLines(view, isBuilding, hasMore) {
  if (!view.running) return [];
  const text = (isBuilding ? "Building graphs…" : "Running…") + (hasMore ? " The run before:" : "");
  return [{ text, tone: "quiet" }];
}
