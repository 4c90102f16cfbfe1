// Starts the page.

let run, tree;

const PAGE_KEYS = {
  "/": () => byId("search").focus(),
  t: () => byId("theme").click(),
};
const VIEWER_KEYS = {
  ...PAGE_KEYS,
  "/": () => byId("find").select(),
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

async function onClick({ target }) {
  const { issue, search } = target.dataset;
  if (issue) copy(target, await fileText(run.findings.get(issue).tabs.find((tab) => tab.key === "issue.md").file));
  if (search) {
    tree.search(search);
    byId("modules").scrollIntoView();
  }
  if (target.hash === location.hash) onRoute(); // a link to the present address fires no hashchange
}

function onRoute() {
  showRoute();
  if (run.modules.has(route().module) && !route().file) byId("modules").scrollIntoView({ block: "nearest" });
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
