// Runs in the head, so that the page never flashes in the other theme.
{
  const root = document.documentElement;
  root.dataset.theme = matchMedia("(prefers-color-scheme: light)").matches ? "light" : "dark";
  try {
    root.dataset.theme = localStorage.getItem("ttchop-theme") ?? root.dataset.theme;
  } catch {} // a sandboxed frame has no storage
  addEventListener("click", (event) => {
    if (event.target.id !== "theme") return;
    root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark";
    try {
      localStorage.setItem("ttchop-theme", root.dataset.theme);
    } catch {}
  });
}
