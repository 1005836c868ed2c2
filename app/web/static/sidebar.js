// Showing and hiding the sidebar. On a narrow screen it is a drawer, which covers the page.

import { byId } from "./dom.js";

const narrow = matchMedia("(max-width: 50rem)");
const isShown = () => document.body.classList.contains("sidebar");

export function setUpSidebar() {
  show(!narrow.matches);
  narrow.onchange = () => show(!narrow.matches);
  byId("toggle-sidebar").onclick = () => show(!isShown());
  byId("backdrop").onclick = closeDrawer;
  byId("notices").addEventListener("notice", closeDrawer);
  byId("skip").onclick = () => {
    closeDrawer();
    byId("prompt").focus();
  };
}

/** False if no drawer was open. */
export function closeDrawer() {
  const open = narrow.matches && isShown();
  if (open) show(false);
  return open;
}

function show(shown) {
  const hadFocus = document.activeElement?.closest("#sidebar");
  document.body.classList.toggle("sidebar", shown);
  byId("toggle-sidebar").ariaExpanded = String(shown);
  // The keyboard must not wander behind the drawer.
  document.querySelector("main").inert = shown && narrow.matches;
  if (narrow.matches && (shown || hadFocus)) byId(shown ? "new-chat" : "toggle-sidebar").focus();
}
