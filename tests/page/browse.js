// Opens a report in headless Chromium, and prints what it shows as JSON.
//
//   node browse.js FILE|URL                  only that
//   node browse.js FILE TASK[=VALUE]...      after those tasks of tasks.js, each on a fresh page
//   node browse.js FILE shot IMAGE [dark]    and takes a screenshot

import assert from "node:assert/strict";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";
import { tasksOn } from "./tasks.js";

const [file, ...steps] = process.argv.slice(2);
const [, image, scheme] = steps[0] === "shot" ? steps.splice(0) : [];
const url = file.startsWith("http://127.") ? file : pathToFileURL(file).href;
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
const page = await browser.newPage({ viewport: { width: 1240, height: file.endsWith(".svg") ? 450 : 900 }, colorScheme: scheme ?? "light" });
const problems = [];
page.on("console", (message) => ["error", "warning"].includes(message.type()) && problems.push(message.text()));
page.on("pageerror", (error) => problems.push(String(error.stack)));
page.on("dialog", (dialog) => problems.push(`a dialog: ${dialog.message()}`));
page.on("request", (request) => request.url().split("#")[0] === url || request.url().startsWith("blob:") || problems.push(`a request: ${request.url()}`));

try {
  await page.goto(url);
  const seen = {};
  if (file.endsWith(".svg")) {
    assert.equal(await page.locator("parsererror").count(), 0);
  } else {
    await page.waitForSelector("body[data-ready]", { timeout: 20_000 });
    seen.seconds = await page.evaluate(() => new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now() / 1000)))));
    seen.total = Number(await page.getAttribute("#total", "data-value"));
    seen.heading = `${await page.textContent("#flame-title")} ${await page.textContent("#total")}`;
    seen.axis = await page.getAttribute("#timeline", "aria-label");
    seen.frames = await page.locator("#flame g").count();
  }
  seen.scripts = await page.locator("script").count();
  for (const [index, step] of steps.entries()) {
    const [, task, value] = step.match(/^(\w+)=?(.*)$/);
    if (index > 0) await page.goto("about:blank").then(() => page.goto(url));
    await page.waitForSelector("body[data-ready]");
    Object.assign(seen, await tasksOn(page)[task](value));
  }
  seen.text = await page.evaluate(() => (document.getElementById("graphic") ?? document.documentElement).textContent);
  if (image) await page.screenshot({ path: image, fullPage: !file.endsWith(".svg") });
  console.log(JSON.stringify(seen));
} finally {
  await browser.close();
  assert.deepEqual(problems, []);
}
