// Paths are from the root of the repository, which is where `npm run lint` runs ESLint.

import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { rules: { eqeqeq: "error", "prefer-const": "error", "no-var": "error", "no-eval": "error" } },
  { files: ["protocols/http/dashboard/**"], languageOptions: { globals: globals.browser } },
  { files: ["tests/peers/**"], languageOptions: { globals: globals.node } },
  // What a test hands to `evaluate` runs in the page.
  { files: ["tests/browser/**"], languageOptions: { globals: { ...globals.node, ...globals.browser } } },
];
