const byText = new Intl.Collator(undefined, { numeric: true }).compare;

function sortBy(heading) {
  const table = heading.closest("table"), body = table.tBodies[0];
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  table.querySelectorAll("th").forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");

  const isFigure = heading.classList.contains("figure");
  const keyed = Array.from(body.rows, (row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: (isFigure ? cell.dataset.value : cell.textContent) ?? "" };
  });
  // Blank cells go last either way.
  keyed.sort((a, b) => (!a.key || !b.key ? !a.key - !b.key : sign * (isFigure ? a.key - b.key : byText(a.key, b.key))));
  body.replaceChildren(...keyed.map(({ row }) => row));
}

for (const grid of document.querySelectorAll(".grid")) {
  const search = grid.querySelector("[type=search]"), peers = grid.querySelector("[type=checkbox]");
  const filter = () => {
    const words = search.value.toLowerCase().split(/\s+/);
    for (const row of grid.querySelectorAll("tbody tr")) {
      const text = Array.from(row.cells, (cell) => cell.textContent).join(" ").toLowerCase();
      row.hidden = (row.classList.contains("peer") && !peers.checked) || !words.every((word) => text.includes(word));
    }
  };
  grid.addEventListener("input", filter);
  filter();
  for (const button of grid.querySelectorAll("th button")) button.addEventListener("click", () => sortBy(button.parentElement));
}
