// All that a link can name is in the address: #module=PATH&call=N&op=N&use=N&file=NAME&line=N, or #finding=ID.

const NUMBERS = ["call", "op", "use", "line"];

// The fields of an address. One of NUMBERS that is no number stays text, and so names nothing.
function route(hash = location.hash) {
  const place = Object.fromEntries(new URLSearchParams(hash.slice(1)));
  for (const name of NUMBERS) if (/^\d+$/.test(place[name])) place[name] = Number(place[name]);
  return place;
}

function href(place) {
  return `#${new URLSearchParams(Object.entries(place).filter(([, value]) => value != null))}`;
}

// Changes the address without a step in the history.
function setAddress(place) {
  history.replaceState(history.state, "", href(place));
}

// Goes to a place without a step in the history, and without scrolling the page.
function replaceRoute(place) {
  setAddress(place);
  showRoute();
}

// Opening the viewer is one step in the history, and moving about in it is none, so one Back leaves it.
function goToFile(place) {
  if (!route().file) history.pushState({ openedHere: true }, "", href(place));
  replaceRoute(place);
}

// Closing it takes that step back. If the address came from outside, there is none to take.
function leaveFile() {
  const { module, call, finding } = route();
  if (history.state?.openedHere) history.back();
  else replaceRoute({ module, call, finding });
}

// Checks the fields of a place one by one. A field that names nothing is dropped, and listed for the reader.
class Address {
  missing = [];
  place = route();

  // Returns what `find` gives for a field's value, or undefined.
  take(name, find) {
    const value = this.place[name];
    if (value == null) return undefined;
    const found = typeof value === (NUMBERS.includes(name) ? "number" : "string") ? find(value) : undefined;
    if (found) return found;
    this.missing.push(`${name} “${value}”`);
    delete this.place[name];
    return undefined;
  }

  get complaint() {
    return this.missing.length && `The address names what this report does not have: ${this.missing.join(", ")}.`;
  }
}

function showRoute() {
  const address = new Address();
  const module = address.take("module", (path) => run.modules.get(path));
  const finding = address.take("finding", (id) => run.findings.get(id));
  const name = location.hash.slice(1);
  if (module) {
    address.take("call", (number) => number === 0 || module.units[number]);
    select(module, address.place.call ?? 0);
  } else if (name && !finding && !address.missing.length && !byId(name)) address.missing.push(`“#${name}”`);
  const shown = (module || finding) && address.place.file && contents(address, module, finding);
  if (shown) openViewer(address, shown);
  else byId("viewer").close();
  fill(byId("lost"), !shown && address.complaint);
}

function select(module, call) {
  tree.select(module);
  if (detail.module !== module || detail.call !== call) detail.show(module, call);
}
