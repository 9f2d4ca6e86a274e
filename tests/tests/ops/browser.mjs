// The browser's side of dashboard.rs: node browser.mjs PLAYWRIGHT SCENARIO NODE_URL ARGUMENT

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";

const [playwright, scenario, url, argument] = process.argv.slice(2);
const { chromium } = createRequire(import.meta.url)(playwright);

const scenarios = {
  async dashboard(page, markup) {
    const [requests, errors] = [[], []];
    page.on("request", (request) => requests.push(request));
    page.on("pageerror", (error) => errors.push(error));
    page.on("console", (message) => message.type() === "error" && errors.push(message.text()));
    const see = (selector, hasText) => page.locator(selector, { hasText }).first().waitFor({ state: "attached" });
    await page.goto(url);
    await see("#health", /^ready$/);
    await see('[data-part="plugin user_activity"]', /running.*block \d+ · lag \d+/);
    assert.equal(await page.locator(".card").count(), 4);
    assert.equal(await page.locator("#graph path").count(), 3);
    await see("#throughput polyline");
    await see("#lag polyline");
    await see("#reorgs td", "chain");
    await see("#part td", "current");
    await see("#part li", markup);

    await page.selectOption("#stream", "actions");
    await see("#tail li", markup);
    await see("#tail li", "12345678901234567890123");
    assert.equal(await page.locator("main img, main script").count(), 0);
    assert.equal(await page.evaluate(() => window.injected), undefined);

    await page.selectOption("#stream", "chain");
    await see("#tail .invalidate", "back to block");
    await see("#tail .void");
    await page.click('[data-part="sink out"]');
    await see("#part", "reads user_activity");
    assert.deepEqual(errors, []);
    assert.ok(requests.every((request) => request.url().startsWith(url) && request.method() === "GET"));
  },

  async login(page, token) {
    await page.goto(url);
    await page.fill("#token", "weir_wrong");
    await page.click("#login button");
    await page.getByText("unknown, or was revoked").waitFor();
    assert.equal(await page.locator(".card").count(), 0);
    await page.fill("#token", token);
    await page.click("#login button");
    await page.locator("#tail li", { hasText: "block" }).first().waitFor();
  },

  // The same blank page is served under two names, of which the node allows one.
  async elsewhere(page, port) {
    const site = createServer((_, response) => response.setHeader("content-type", "text/html").end("<p>elsewhere"));
    await once(site.listen(Number(port), "127.0.0.1"), "listening");
    const attempt = async (stream) => {
      const body = JSON.stringify({ from: location.hostname });
      await fetch(stream, { method: "POST", mode: "no-cors", body }).catch(() => {});
      const fetched = await fetch(`${stream}?follow=false`).then((response) => response.text(), String);
      const heard = await new Promise((resolve) => {
        const source = new EventSource(stream);
        source.onmessage = ({ data }) => data.includes("the test") && resolve(true);
        source.onerror = () => resolve(false);
      });
      return [fetched.includes("the test"), heard];
    };
    for (const host of ["127.0.0.1", "localhost"]) {
      await page.goto(`http://${host}:${port}`);
      const isAllowed = host === "localhost";
      assert.deepEqual(await page.evaluate(attempt, `${url}/v1/streams/notes`), [isAllowed, isAllowed]);
    }
    site.close();
  },
};

const executablePath = process.env.CHROMIUM ?? execSync("command -v chromium", { encoding: "utf8" }).trim();
const browser = await chromium.launch({ executablePath });
try {
  const page = await browser.newPage();
  page.setDefaultTimeout(90_000);
  await scenarios[scenario](page, argument);
} finally {
  await browser.close();
}
