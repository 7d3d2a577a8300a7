// The page is whole without this, which adds a step slider to the samples, and responds to the pointer.
"use strict";

for (const panel of document.querySelectorAll(".panel")) {
  const slider = panel.querySelector("input");
  const steps = [...panel.querySelectorAll(".step")];
  const show = () => {
    steps.forEach((step, index) => (step.hidden = index !== slider.valueAsNumber));
    panel.querySelector("output").textContent = steps[slider.valueAsNumber].querySelector("h3").textContent;
  };
  panel.classList.add("sliding");
  slider.hidden = steps.length < 2;
  slider.addEventListener("input", show);
  show();
}

for (const name of document.querySelectorAll("[data-run]")) {
  const pickOut = (isOn) => {
    for (const series of document.querySelectorAll(".series")) {
      series.classList.toggle("faded", isOn && series.dataset.ofRun !== name.dataset.run);
    }
  };
  name.addEventListener("pointerenter", () => pickOut(true));
  name.addEventListener("pointerleave", () => pickOut(false));
}

const readout = document.getElementById("readout");

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// A reading is [step, value], or [first step, last step, mean].
function describe(series, step) {
  const distance = (reading) => Math.abs((reading[0] + reading.at(-2)) / 2 - step);
  const nearest = JSON.parse(series.dataset.readings).reduce((a, b) => (distance(b) < distance(a) ? b : a));
  const steps = nearest.slice(0, -1).map((each) => each.toLocaleString("en"));
  const label = element("span", series.dataset.label);
  label.prepend(element("i", "", `swatch ${series.classList[1]}`));
  const where = steps.length > 1 ? `mean of steps ${steps.join(" to ")}` : `step ${steps[0]}`;
  return [label, element("b", nearest.at(-1)), element("small", where)];
}

for (const chart of document.querySelectorAll(".chart")) {
  const plot = chart.querySelector(".plot");
  const cursor = chart.querySelector(".cursor");
  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    const share = Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1);
    const step = share * Number(chart.dataset.lastStep);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, `${100 * share}%`);
    readout.replaceChildren(...[...chart.querySelectorAll(".series")].flatMap((series) => describe(series, step)));
    readout.hidden = false;
    const room = document.documentElement.clientWidth - readout.offsetWidth - 8;
    readout.style.left = `${Math.max(Math.min(event.clientX + 14, room), 0)}px`;
    readout.style.top = `${Math.min(event.clientY + 18, innerHeight - readout.offsetHeight - 8)}px`;
  });
  plot.addEventListener("pointerleave", () => (readout.hidden = true));
}
