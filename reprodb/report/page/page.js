"use strict";
// The page reads in full without this script, which adds the filter and the theme switch.
const root = document.documentElement;
document.getElementById("controls").hidden = false;

document.getElementById("theme").addEventListener("click", () => {
  const dark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
});

document.getElementById("filter").addEventListener("input", (event) => {
  const wanted = event.target.value.trim().toLowerCase();
  for (const part of document.querySelectorAll("[data-case]")) {
    part.hidden = !part.dataset.case.toLowerCase().includes(wanted);
  }
});

function unfold(hash) {
  const card = document.getElementById(hash.slice(1));
  if (card instanceof HTMLDetailsElement) {
    card.hidden = false;
    card.open = true;
  }
}
addEventListener("click", (event) => unfold(event.target.closest("a")?.hash ?? ""));
unfold(location.hash);
