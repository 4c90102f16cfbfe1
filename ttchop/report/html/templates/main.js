// Starts the page.

let run, tree;

// Puts the cursor in a search box with its old text selected, so that typing replaces it.
function startSearch(box) {
  box.focus({ preventScroll: true });
  box.select();
}

const PAGE_KEYS = {
  "/": () => {
    startSearch(byId("search"));
    byId("modules").scrollIntoView();
  },
  t: () => byId("theme").click(),
};
const VIEWER_KEYS = {
  ...PAGE_KEYS,
  "/": () => startSearch(byId("find")),
  "[": () => stepTab(-1),
  "]": () => stepTab(1),
  p: () => follow(byId("previous")),
  n: () => follow(byId("next")),
};

function onKey(event) {
  const action = (byId("viewer").open ? VIEWER_KEYS : PAGE_KEYS)[event.key];
  if (!action || event.target.matches("input") || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  action();
}

async function onClick(event) {
  const { target } = event;
  const { issue, search } = target.dataset;
  if (issue) copy(target, await fileText(run.findings.get(issue).tabs.find((tab) => tab.key === "issue.md").file));
  if (search) {
    tree.search(search);
    byId("modules").scrollIntoView();
  }
  const link = target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (route(link.hash).file) {
    event.preventDefault();
    follow(link);
  } else if (link.hash === location.hash) onRoute(); // a link to the present address fires no hashchange
}

function onRoute(event) {
  showRoute();
  // A reader who comes back from the viewer wants the page as they left it.
  const inViewer = route().file || (event && route(new URL(event.oldURL).hash).file);
  if (run.modules.has(route().module) && !inViewer) byId("modules").scrollIntoView({ block: "nearest" });
}

async function start() {
  for (const line of document.querySelectorAll(".snippet code")) fill(line, highlight(line.textContent, "script"));
  run = await loadRun();
  tree = new Tree();
  const [first] = run.findings.values();
  select((first?.fails && run.modules.get(first.modules[0])) || run.root, 0);
  onRoute();
  addEventListener("hashchange", onRoute);
  addEventListener("keydown", onKey);
  addEventListener("click", onClick);
}

start().catch((error) => fill(byId("detail"), el("p", `This browser cannot show the modules: ${error}`)));
