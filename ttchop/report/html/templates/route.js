// All that a link can name is in the address: #module=PATH&call=N&op=N&use=N&file=NAME&line=N, or #finding=ID.

function route(hash = location.hash) {
  const place = Object.fromEntries(new URLSearchParams(hash.slice(1)));
  for (const name of ["call", "op", "use", "line"]) place[name] = /^\d+$/.test(place[name]) ? Number(place[name]) : null;
  return place;
}

function href(place) {
  return `#${new URLSearchParams(Object.entries(place).filter(([, value]) => value != null))}`;
}

// Goes to a place without a step in the history, and without scrolling the page.
function replaceRoute(place) {
  history.replaceState(null, "", href(place));
  showRoute();
}

function showRoute() {
  const place = route();
  const module = run.modules.get(place.module);
  if (module) select(module, place.call ?? 0);
  const finding = run.findings.get(place.finding);
  if (place.file && (module || finding)) openViewer(place, module, finding);
  else byId("viewer").close();
}

function select(module, call) {
  tree.select(module);
  if (detail.module !== module || detail.call !== call) detail.show(module, call);
}
