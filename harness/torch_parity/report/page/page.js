// The list of cases: its filter and its links.

const filter = document.getElementById("filter"), chosenStatus = document.getElementById("status");
const cases = [...document.querySelectorAll(".case")].map(node => {
  const texts = [node.firstElementChild, node.querySelector(".findings")].map(part => part?.textContent ?? "");
  return { node, text: [node.dataset.causes, ...texts].join(" ").toLowerCase() };
});

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/);
  for (const { node, text } of cases) {
    const hasStatus = !chosenStatus.value || node.dataset.status === chosenStatus.value;
    node.hidden = !(hasStatus && words.every(word => text.includes(word)));
  }
  for (const group of document.querySelectorAll(".group")) group.hidden = !group.querySelector(".case:not([hidden])");
  document.getElementById("count").textContent = `${cases.filter(({ node }) => !node.hidden).length} of ${cases.length} cases`;
  drawOpenCases();
}

function drawOpenCases() {
  for (const node of document.querySelectorAll(".case[open]")) drawPictures(node);
}

// A link must work even if the filter hides its target, or the browser has not opened it.
function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (!target) return;
  if (target.hidden) {
    filter.value = chosenStatus.value = "";
    applyFilter();
  }
  if (target.matches(".case")) target.open = true;
  drawOpenCases();
  target.scrollIntoView();
}

filter.form.onsubmit = event => event.preventDefault();
filter.oninput = chosenStatus.onchange = applyFilter;
document.addEventListener("toggle", drawOpenCases, true);
document.addEventListener("click", event => reveal(event.target.closest("a")?.hash ?? ""));
addEventListener("resize", drawOpenCases);
addEventListener("hashchange", () => reveal(location.hash));
// After Back, the browser puts the form's values back only once the page is shown, and tells nobody.
for (const name of ["pageshow", "popstate"]) addEventListener(name, () => setTimeout(applyFilter));
applyFilter();
reveal(location.hash);
