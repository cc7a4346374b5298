// What the tests share: one browser for a file, a broker and a page for each test, and the steps that a person takes.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";

import { Triq, launchBrowser, openDashboard } from "./harness.js";

let browser;
before(async () => (browser = await launchBrowser()));
after(() => browser?.close());

class Operator {
  constructor(page) {
    this.page = page;
    this.dialog = page.getByRole("dialog");
  }

  /** Follows the menu, and then a tab. */
  async go(entry, tab) {
    await this.page.getByRole("navigation", { name: "Main" }).getByRole("link", { name: entry, exact: true }).click();
    await this.page.getByRole("heading", { name: entry, exact: true, level: 1 }).waitFor();
    if (tab) await this.follow(tab);
  }

  async follow(name) {
    const left = await this.page.waitForSelector("main");
    await this.page.getByRole("main").getByRole("link", { name, exact: true }).first().click();
    await left.waitForElementState("hidden");
  }

  /** Chooses a list's filter, or sorts it by a column. */
  choose(name) {
    return this.page.getByRole("main").getByRole("link", { name, exact: true }).first().click();
  }

  search(text) {
    return this.page.getByRole("searchbox").first().fill(text);
  }

  async signIn(name, password) {
    await this.page.getByRole("heading", { name: "Sign in" }).waitFor();
    await this.fill({ Username: name, Password: password });
    await this.press("Sign In");
  }

  button(name) {
    return this.page.getByRole("button", { name, exact: true });
  }

  press(name) {
    return this.button(name).click();
  }

  field(label) {
    return this.page.getByLabel(label, { exact: true }).and(this.page.locator("input, select, textarea"));
  }

  /** By label: a boolean for a switch, and otherwise what is typed or chosen. */
  async fill(values) {
    for (const [label, value] of Object.entries(values)) {
      const field = this.field(label);
      if (typeof value === "boolean") await field.setChecked(value);
      else if (await field.evaluate((element) => element.tagName === "SELECT"))
        await field.selectOption({ label: value });
      else await field.fill(value);
    }
  }

  pressInDialog(name) {
    return this.dialog.getByRole("button", { name, exact: true }).click();
  }

  /** Fills the open dialog, presses its button, and waits for it to close. */
  async finish(name, values = {}) {
    await this.fill(values);
    await this.pressInDialog(name);
    await this.page.locator("dialog").waitFor({ state: "detached" });
  }

  async saveSettings(values) {
    await this.fill(values);
    const saved = await this.page.waitForSelector("form");
    await this.press("Save Changes");
    await saved.waitForElementState("hidden");
  }

  see(text) {
    return this.page.getByText(text).first().waitFor();
  }

  /** The error that is shown beside a field. */
  errorOf(label) {
    return this.field(label).evaluate(
      (field) => field.ariaInvalid && field.closest(".field").querySelector(".error").textContent,
    );
  }

  /** The text of these cells in each row of a card's table, or of the page's only one. */
  rows(columns, card) {
    const within = card ? this.page.getByRole("region", { name: card, exact: true }) : this.page.getByRole("main");
    return within
      .locator("tbody tr")
      .evaluateAll(
        (rows, columns) => rows.map((row) => columns.map((at) => row.cells[at].innerText.split("\n")[0])),
        columns,
      );
  }
}

const statusOf = (fault) => Number(fault.match(/^Failed to load resource: .* status of (\d+)/)?.[1]);

/**
 * A test that fails on any fault in the page. Chromium reports each refused request in the console, so a story lists the
 * statuses of those that it causes on purpose.
 */
export function story(title, { env, refusals = [], isCluster = false }, steps) {
  test(title, async (t) => {
    const triq = await (isCluster ? Triq.startCluster() : Triq.start(env));
    t.after(() => triq.stop());
    const { page, close } = await openDashboard(browser, triq);
    let faults;
    try {
      await steps(new Operator(page), triq);
    } finally {
      faults = (await close()).filter((fault) => !refusals.includes(statusOf(fault)));
      faults.forEach((fault) => t.diagnostic(fault));
    }
    assert.deepEqual(faults, []);
  });
}
