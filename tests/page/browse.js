// Opens a report in headless Chromium, and prints what it shows as JSON.
//
//   node browse.js FILE|URL                  only that
//   node browse.js FILE use                  after trying each control on the demo's report
//   node browse.js FILE shot IMAGE [dark]    and takes a screenshot

import assert from "node:assert/strict";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

const [file, task, image, scheme] = process.argv.slice(2);
const url = file.startsWith("http://127.") ? file : pathToFileURL(file).href;
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
const page = await browser.newPage({ viewport: { width: 1240, height: file.endsWith(".svg") ? 450 : 900 }, colorScheme: scheme ?? "light" });
const problems = [];
page.on("console", (message) => ["error", "warning"].includes(message.type()) && problems.push(message.text()));
page.on("pageerror", (error) => problems.push(String(error.stack)));
page.on("dialog", (dialog) => problems.push(`a dialog: ${dialog.message()}`));
page.on("request", (request) => request.url() === url || request.url().startsWith("blob:") || problems.push(`a request: ${request.url()}`));

const total = async () => Number(await page.getAttribute("#total", "data-value"));
const frame = (name) => page.locator(`#flame g[name="${name}"]`);
const width = async (name) => Number(await frame(name).first().getAttribute("width"));

async function zoomAndSearch() {
  await page.selectOption("#view", "allocated");
  const [all, before] = [await width("all"), await width("read_request")];
  assert(before < all / 2);
  await frame("read_request").locator("rect").click();
  assert.equal(await width("read_request"), all);
  await page.click("#unzoom");
  assert.equal(await width("read_request"), before);

  await page.keyboard.press("/");
  await page.keyboard.type("OPEN_sess");
  assert.match(await page.textContent("#matches"), /^11\.7 MiB match/);
  const colour = (name) => frame(name).first().locator("rect").getAttribute("fill");
  assert.notEqual(await colour("open_session"), await colour("worker"));
  await page.fill("#search", "(");
  assert.equal(await page.textContent("#matches"), "No match");
  await page.fill("#search", "");

  const whole = await total();
  await page.check("#invert");
  assert.equal(await total(), whole);
  assert.match(await frame("open_session").first().getAttribute("transform"), /,20\)$/);
  await page.uncheck("#invert");

  await page.focus("#flame");
  for (const key of ["ArrowDown", "ArrowDown", "ArrowDown", "Enter"]) await page.keyboard.press(key);
  assert.equal(await page.locator("#flame g.fade").count(), 3);
  await page.keyboard.press("Escape");
  assert.equal(await page.locator("#flame g.fade").count(), 0);
}

async function range() {
  await page.selectOption("#view", "outlived");
  const whole = await total();
  const end = Number(await page.inputValue("#to"));
  const part = async (from, to) => {
    await page.fill("#from", "0");
    await page.fill("#to", String(to));
    await page.fill("#from", String(from));
    await page.keyboard.press("Enter");
    return total();
  };
  assert.equal(await part(0, 0.0001), 0);
  assert.match(await page.textContent("#lanes-note"), /^0 threads/);
  assert.equal(await page.locator("#matrix button").count(), 0);
  assert.equal(await part(0.0001, end), whole);
  await page.click("#whole");

  const chart = page.locator(".u-over");
  await chart.scrollIntoViewIfNeeded();
  const { x, y, width } = await chart.boundingBox();
  await page.mouse.move(x + width / 4, y + 20);
  await page.mouse.down();
  await page.mouse.move(x + width / 2, y + 20, { steps: 4 });
  await page.mouse.up();
  assert(Math.abs(Number(await page.inputValue("#to")) - end / 2) < 0.002);
  assert.match(await page.textContent("#flame-title"), /^Growth of outlived from/);
  await page.click("#whole");
  assert.equal(await total(), whole);
}

async function threads() {
  await page.selectOption("#view", "live");
  assert.equal(await page.locator(".lane.left").count(), 3);
  await page.locator(".lane.left").first().click();
  assert.equal(await total(), 100 * 4096);

  assert.equal(await page.locator("#matrix button").count(), 3);
  await page.locator("#matrix button").first().focus();
  await page.keyboard.press("Enter");
  assert.equal(await total(), 1000 * 208);
  assert.equal(await frame("reader").count(), 1);
  assert.match(await page.textContent("#flame-title"), /^Freed by worker/);
}

try {
  await page.goto(url);
  const seen = {};
  if (file.endsWith(".svg")) {
    assert.equal(await page.locator("parsererror").count(), 0);
  } else {
    await page.waitForSelector("body[data-ready]", { timeout: 20_000 });
    seen.seconds = await page.evaluate(() => new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now() / 1000)))));
    seen.total = await total();
    seen.frames = await page.locator("#flame g").count();
  }
  seen.scripts = await page.locator("script").count();
  if (task === "use") {
    for (const check of [zoomAndSearch, range, threads]) await check();
    const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const light = await background();
    await page.click("#theme");
    assert.notEqual(await background(), light);
  }
  seen.text = await page.evaluate(() => (document.getElementById("graphic") ?? document.documentElement).textContent);
  if (task === "shot") await page.screenshot({ path: image, fullPage: !file.endsWith(".svg") });
  console.log(JSON.stringify(seen));
} finally {
  await browser.close();
  assert.deepEqual(problems, []);
}
