// What a reader does on a page. A task checks what it can, and returns what the calling test needs.

import assert from "node:assert/strict";

export function tasksOn(page) {
  const total = async () => Number(await page.getAttribute("#total", "data-value"));
  const frame = (name) => page.locator(`#flame g[name="${name}"]`);
  const width = async (name) => Number(await frame(name).first().getAttribute("width"));
  const colour = (name) => frame(name).first().locator("rect").getAttribute("fill");
  const lane = (name) => page.locator(".lane", { hasText: name });
  const faded = () => page.locator("#flame g.fade").count();
  const times = async () => [Number(await page.inputValue("#from")), Number(await page.inputValue("#to"))];
  const typeRange = async (from, to) => {
    await page.fill("#from", String(from));
    await page.fill("#to", String(to));
    await page.keyboard.press("Enter");
  };
  const isInSight = async (element) => {
    const [box, holder] = [await element.boundingBox(), await page.locator("#flame").boundingBox()];
    return box.y >= holder.y && box.y + box.height <= holder.y + holder.height + 1;
  };
  const picture = () =>
    page.evaluate(() => [
      ...["process", "view", "unit", "thread", "from", "to", "search"].map((id) => document.getElementById(id).value),
      ...["heading", "flame-title", "total", "flame", "lanes"].map((id) => document.getElementById(id).textContent),
    ]);

  // These run on the demo's report.
  const ofDemo = {
    async zoomAndSearch() {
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
      assert.equal(await faded(), 3);
      await page.keyboard.press("Escape");
      assert.equal(await faded(), 0);
    },

    async range() {
      await page.selectOption("#view", "peak");
      const [whole, [, end]] = [await total(), await times()];
      const chart = page.locator(".u-over");
      await chart.scrollIntoViewIfNeeded();
      const { x, y, width } = await chart.boundingBox();
      await page.mouse.move(x + width * 0.9, y + 20);
      await page.mouse.down();
      await page.mouse.move(x + width, y + 20, { steps: 4 });
      await page.mouse.up();
      const [from] = await times();
      assert(from > 0 && from <= end * 0.9 + 0.002, `${from} of ${end}`);
      assert.deepEqual([await page.inputValue("#view"), await total()], ["peak", whole]);
      assert.match(await page.textContent("#flame-title"), /in the whole trace/);
      await page.selectOption("#view", "outlived");
      assert.match(await page.textContent("#flame-title"), /^Growth of outlived from/);

      await typeRange(end + 5, from);
      assert.deepEqual(await times(), [from, end]);
      assert.match(await page.textContent("#range-hint"), /swapped.*was cut/);
      await typeRange(end + 5, end + 6);
      assert.deepEqual(await times(), [0, end]);
      assert.match(await page.textContent("#range-hint"), /that range has none of it/);
    },

    async lanesAndCells() {
      await page.selectOption("#view", "temporary");
      await page.selectOption("#unit", "blocks");
      assert.equal(await page.locator(".lane.left").count(), 3);
      await page.locator(".lane.left").first().click();
      assert.deepEqual([await page.inputValue("#view"), await total()], ["outlived", 100 * 4096]);
      await page.click("#everything");
      assert.equal(await total(), 300 * 4096);

      assert.equal(await page.locator("#matrix button").count(), 3);
      await page.locator("#matrix button").first().focus();
      await page.keyboard.press("Enter");
      assert.equal(await total(), 1000 * 208);
      assert.equal(await frame("reader").count(), 1);
      assert.match(await page.textContent("#flame-title"), /^Freed by worker/);
      await page.keyboard.press("Escape");
      assert.equal(await total(), 3000 * 208);
    },

    async narrow() {
      await page.setViewportSize({ width: 420, height: 800 });
      await page.waitForFunction(() => document.documentElement.scrollWidth <= 420);
      const cut = (all) => all.filter((it) => it.scrollWidth > it.clientWidth || it.clientWidth < 40).map((it) => it.textContent);
      assert.deepEqual(await page.locator(".lane > span, .frames > span").evaluateAll(cut), []);
      for (const wide of [".source", ".track"]) assert((await page.locator(wide).first().boundingBox()).width > 300, wide);
    },
  };

  // These run on the report of page_cases.c.
  const ofCases = {
    async lines() {
      const hovers = await frame("loses_twice").locator("title").allTextContents();
      assert.deepEqual(hovers.map((it) => it.split(",")[0]), ["loses_twice at page_cases.c:11: 293 KiB", "loses_twice at page_cases.c:12: 195 KiB"]);
      await page.fill("#search", "page_cases.c:12");
      assert.match(await page.textContent("#matches"), /^195 KiB match/);
      await page.fill("#search", "page_cases.c:1");
      assert.equal(await page.textContent("#matches"), "No match");
    },

    async deepMatch() {
      assert.equal(await frame("rare_leaf").count(), 0);
      await page.fill("#search", "rare_leaf");
      await page.keyboard.press("Enter");
      assert((await faded()) > 60 && (await isInSight(frame("rare_leaf"))));
    },

    async setAside() {
      await page.fill("#search", "set aside");
      await page.keyboard.press("Enter");
      await page.fill("#search", "");
      const fills = await page.locator("#flame rect").evaluateAll((all) => all.map((it) => it.getAttribute("fill")));
      assert(fills.length > 3 && new Set(fills).size === 1, String(fills));
      assert.match(await lane("page_cases").textContent(), /set aside$/);
    },

    async shortLife() {
      const [, start, exit] = (await lane("leaker").getAttribute("title")).match(/from (\d+) ms to its exit at (\d+) ms/).map(Number);
      await typeRange((start - 1) / 1000, (exit + 1) / 1000);
      assert.match(await lane("leaker").textContent(), /left 488 KiB behind$/);
      await typeRange(0, 0.6);
      assert.match(await lane("giver").textContent(), /handed off 68.4 KiB$/);
      assert.equal(await page.locator(".lane.left").count(), 1);
    },
  };

  return {
    ...ofDemo,
    ...ofCases,

    async theme() {
      const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
      const light = await background();
      await page.click("#theme");
      assert.notEqual(await background(), light);
    },

    // The report has page_cases.c and then the demo, and opens on the demo.
    async links() {
      const steps = [
        async () => page.selectOption("#process", await page.locator("#process option", { hasText: "page_cases" }).getAttribute("value")),
        () => page.selectOption("#view", "allocated"),
        () => page.selectOption("#unit", "blocks"),
        async () => page.selectOption("#thread", await page.locator("#thread option", { hasText: "leaker" }).getAttribute("value")),
        async () => typeRange(0.1, (await times())[1]),
        () => page.locator("#search").pressSequentially("rare_leaf"),
        () => page.keyboard.press("Enter"),
      ];
      const pictures = [await picture()];
      for (const step of steps) pictures.push(await step().then(picture));
      assert.equal(new Set(pictures.map(String)).size, pictures.length, pictures.map((it) => it.slice(0, 9)).join("\n"));
      const link = page.url();
      await page.reload();
      await page.waitForSelector("body[data-ready]");
      for (const [index, earlier] of [...pictures].reverse().entries()) {
        if (index > 0) await page.evaluate(() => new Promise((done) => (addEventListener("popstate", done), history.back())));
        assert.deepEqual(await picture(), earlier);
      }
      await page.goto("about:blank");
      await page.goto(link);
      await page.waitForSelector("body[data-ready]");
      assert.deepEqual(await picture(), pictures.at(-1));
      await page.evaluate(() => location.replace("#view=<b>&thread=x-&from=soon&zoom=..&unit=1&freer=1"));
      await page.waitForSelector("#note");
      assert.match(await page.textContent("#note"), /^The link's view is not in this report/);
      return { link };
    },

    async labels() {
      const inSight = [];
      for (const it of await page.locator("#flame g").all()) if (await isInSight(it)) inSight.push(await it.locator("div").textContent());
      return { labels: inSight, hovers: await page.locator("#flame title").allTextContents() };
    },

    async legend() {
      const read = () =>
        page.evaluate(() => Object.fromEntries([...document.querySelectorAll(".u-series")].map((it) => [it.querySelector(".u-label").textContent, it.querySelector(".u-value").textContent])));
      const legend = { "at the end": await read() };
      const chart = page.locator(".u-over");
      const { width } = await chart.boundingBox();
      for (const [name, x] of Object.entries({ "at the start": 0.1, early: width / 10 })) {
        await chart.hover({ position: { x, y: 20 } });
        await page.evaluate(() => new Promise(requestAnimationFrame));
        legend[name] = await read();
      }
      return { legend };
    },

    async proof() {
      const seen = {};
      for (const view of ["leaked", "reachable"]) {
        await page.click(`#${view}`);
        seen[view] = Number(await page.getAttribute(`#${view}`, "value"));
        assert.deepEqual([await page.inputValue("#view"), await total()], [view, seen[view]]);
      }
      await page.waitForSelector("#holders details[open] > :not(summary)");
      await page.click("#types-part summary");
      assert(await page.locator("#types td").first().isVisible());
      return { ...seen, holders: await page.locator("#holders details").count() };
    },

    // Reads every figure for each of the fragments, and what a click on it opens.
    async figures(fragments) {
      const read = async (fragment) => {
        await new Promise((done) => (addEventListener("hashchange", done), location.replace(`#${fragment}&view=live`)));
        const byId = (id) => document.getElementById(id);
        while (!byId("more").hidden) byId("more").click();
        const [from, to] = ["from", "to"].map((id) => Math.round(byId(id).valueAsNumber * 1000));
        const totals = {};
        for (const view of [...byId("view").options].map((it) => it.value).filter((it) => /^(live|outlived|cross-thread|allocated|freed)$/.test(it))) {
          byId("view").value = view;
          byId("view").dispatchEvent(new Event("change"));
          const { dataset, textContent: text } = byId("total");
          if (byId("flame-title").textContent.includes("whole trace")) continue;
          totals[view] = { value: Number(dataset.value), interval: dataset.interval.split(" ").filter(Boolean).map(Number), text };
        }
        const clicked = (selector) =>
          [...document.querySelectorAll(selector).keys()].map((index) => {
            const it = document.querySelectorAll(selector)[index];
            it.click();
            const [opened, frames] = [Number(byId("total").dataset.value), document.querySelectorAll("#flame g").length];
            return { value: Number(it.value), title: it.title, text: it.lastChild.textContent, isRed: it.matches(".left"), opened, frames };
          });
        return { from, to, totals, lanes: clicked(".lane"), cells: clicked("#matrix button") };
      };
      // Chromium warns about a page that adds to its history as fast as this.
      await page.evaluate(() => void (history.pushState = () => {}));
      const figures = [];
      for (const fragment of fragments.split(",")) figures.push(await page.evaluate(read, fragment));
      return { figures };
    },
  };
}
