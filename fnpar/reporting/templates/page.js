// Pointing at a legend's entry singles out its lines, and pressing it keeps them so.
for (const group of document.querySelectorAll(".linked")) {
  const buttons = [...group.querySelectorAll("button")];
  const pressed = (button) => button.getAttribute("aria-pressed") === "true";
  const show = (pointed) => {
    const chosen = buttons.filter((b) => b === pointed || pressed(b)).map((b) => b.dataset.line);
    for (const line of group.querySelectorAll("[data-line]")) {
      line.classList.toggle("faded", chosen.length > 0 && !chosen.includes(line.dataset.line));
    }
  };
  for (const button of buttons) {
    button.addEventListener("pointerenter", () => show(button));
    button.addEventListener("pointerleave", () => show());
    button.addEventListener("click", () => {
      button.setAttribute("aria-pressed", !pressed(button));
      show();
    });
  }
}
