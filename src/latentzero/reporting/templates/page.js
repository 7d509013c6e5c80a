// The page renders without this script. It adds the legend toggles and the hover tooltip.
const tooltip = document.getElementById("tooltip");
const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

function createElement(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function createTooltipRow({ label, color, x, y }, pointerX) {
  const nearestIndex = x.reduce((best, value, i) => (Math.abs(value - pointerX) < Math.abs(x[best] - pointerX) ? i : best), 0);
  const row = createElement("div", "");
  row.style.setProperty("--group-color", color);
  row.append(createElement("span", label, "group-label"), createElement("b", y[nearestIndex]));
  return row;
}

for (const section of document.querySelectorAll("section")) {
  const groupElements = [...section.querySelectorAll("[data-group]:not(.forecast *)")];
  const hiddenGroups = new Set();
  const toggleClass = (className, predicate) =>
    groupElements.forEach((element) => element.classList.toggle(className, predicate(element.dataset.group)));

  for (const button of section.querySelectorAll("nav button")) {
    button.onpointerenter = () => toggleClass("dimmed", (group) => group !== button.value && !hiddenGroups.has(button.value));
    button.onpointerleave = () => toggleClass("dimmed", () => false);
    button.onclick = () => {
      if (!hiddenGroups.delete(button.value)) hiddenGroups.add(button.value);
      button.setAttribute("aria-pressed", !hiddenGroups.has(button.value));
      toggleClass("hidden", (group) => hiddenGroups.has(group));
      toggleClass("dimmed", () => false);
    };
  }

  for (const plot of section.querySelectorAll(".plot")) {
    const { xMax, xLabel, rows } = JSON.parse(plot.dataset.tooltip);
    plot.onpointerleave = () => (tooltip.hidden = true);
    plot.onpointermove = ({ clientX, clientY }) => {
      const bounds = plot.querySelector(".plot-area").getBoundingClientRect();
      const fraction = Math.min(Math.max((clientX - bounds.left) / bounds.width, 0), 1);
      const pointerX = fraction * xMax;
      const visibleRows = rows.filter(({ label, x }) => !hiddenGroups.has(label) && pointerX <= x.at(-1) + xMax / 50);
      plot.style.setProperty("--pointer-x", `${bounds.left + fraction * bounds.width - plot.getBoundingClientRect().left}px`);
      tooltip.replaceChildren(
        createElement("div", `${compactFormat.format(pointerX)} ${xLabel}`, "muted"),
        ...visibleRows.map((row) => createTooltipRow(row, pointerX)),
      );
      tooltip.hidden = false;
      const fitsOnRight = clientX + tooltip.offsetWidth + 32 < innerWidth;
      tooltip.style.left = `${Math.max(fitsOnRight ? clientX + 16 : clientX - tooltip.offsetWidth - 16, 0)}px`;
      tooltip.style.top = `${Math.min(clientY + 16, innerHeight - tooltip.offsetHeight)}px`;
    };
  }
}
