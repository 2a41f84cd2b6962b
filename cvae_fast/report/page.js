const cards = [...document.querySelectorAll(".slider")];
const pictures = [...document.querySelectorAll(".picture")];
let example = examples[0];

function show(card, i) {
  const input = card.querySelector("input"), slider = example.sliders[i];
  const values = slider.values[input.value];
  card.querySelector(".result").src = slider.frames[input.value];
  card.querySelectorAll("output").forEach((output, k) => output.textContent = values[k]);
  input.setAttribute("aria-valuetext", values[0]);
}

function reset() {
  pictures.forEach((button, i) => button.setAttribute("aria-pressed", examples[i] === example));
  cards.forEach((card, i) => {
    const input = card.querySelector("input"), slider = example.sliders[i];
    const [low, high] = card.querySelector(".ends").children;
    input.max = slider.frames.length - 1;
    input.value = slider.start;
    card.querySelector(".given").src = example.given;
    low.textContent = slider.values[0][0];
    high.textContent = slider.values.at(-1)[0];
    show(card, i);
  });
}

cards.forEach((card, i) => card.querySelector("input").oninput = () => show(card, i));
pictures.forEach((button, i) => button.onclick = () => { example = examples[i]; reset(); });
document.querySelector("#reset").onclick = reset;
// After Back, a browser may put the sliders where they were, and tell no one.
addEventListener("pageshow", () => cards.forEach(show));
reset();

const dialog = document.querySelector("dialog");
document.querySelectorAll(".zoom").forEach(button => button.onclick = () => {
  const drawing = button.firstElementChild.cloneNode(true);
  drawing.style.setProperty("--width", `${drawing.getAttribute("width")}px`);
  dialog.querySelector("span").textContent = drawing.getAttribute("aria-label") ?? drawing.alt;
  dialog.querySelector(".scroll").replaceChildren(drawing);
  dialog.showModal();
});

// The serialiser adds the namespace that SVG needs outside a page.
document.querySelectorAll("a.vector").forEach(link => link.onclick = () => {
  const text = new XMLSerializer().serializeToString(link.closest("figure").querySelector("svg"));
  link.href = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(text)}`;
});
