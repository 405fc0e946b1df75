// The page's side of browser.py.
const bytes = await (await fetch("bytes")).arrayBuffer();
const messages = await (await fetch("messages.json")).json();
const frame = () => new Promise(requestAnimationFrame);
const painted = () => frame().then(() => new Promise((done) => setTimeout(done)));
let model;
let next = 1;

// Every message brings bytes of its own, as it would from a socket.
function decoded(message) {
  return Object.entries(message).map(([name, value]) => [
    name,
    value?.offset === undefined ? value : new DataView(bytes.slice(value.offset, value.offset + value.length)),
  ]);
}

function deliver(message) {
  for (const [name, value] of decoded(message)) model.set(name, value);
}

/** Milliseconds from having the traits until every panel is on screen. */
export async function mount() {
  const traits = Object.fromEntries(decoded(messages[0]));
  const start = performance.now();
  model = (await import("./widget.js")).showOffline(document.querySelector("main"), traits);
  while (
    document.querySelector(".tw-card canvas:not([aria-label])") ||
    !document.querySelector(".tw-board canvas")
  )
    await frame();
  await painted();
  return performance.now() - start;
}

function restart() {
  deliver(
    Object.fromEntries(Object.entries(messages[0]).filter(([name]) => /^_(page|head)/.test(name))),
  );
  next = 1;
}

export async function rewind() {
  restart();
  model.set("step", null);
  for (let i = 0; i < 3; i++) await painted();
}

/** Deliver the recorded pushes, going back to the first state after the last. */
export async function update(count, perFrame) {
  for (let i = 1; i <= count; i++) {
    if (next === messages.length) restart();
    deliver(messages[next++]);
    if (i % perFrame === 0) await painted();
  }
}

/** Move the slider once in every frame. Returns frames a second. */
export async function scrub(frames) {
  const slider = document.querySelector(".tw-transport input");
  await frame();
  const start = performance.now();
  for (let i = 0; i < frames; i++) {
    slider.value = (i * 37) % 1000;
    slider.dispatchEvent(new Event("input"));
    await frame();
  }
  return (1000 * frames) / (performance.now() - start);
}

/** Headless Chromium has no hidden tabs. What marks one is that it gets no animation frames. */
export function hide() {
  const waiting = [];
  window.requestAnimationFrame = (callback) => waiting.push(callback);
}
