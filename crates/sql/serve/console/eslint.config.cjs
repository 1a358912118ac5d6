// CommonJS, so that NODE_PATH can point at packages outside the checkout.
const { builtinRules } = require("eslint/use-at-your-own-risk");

// conda-forge's ESLint comes without @eslint/js, which is only this list.
const recommended = [...builtinRules].filter(([, rule]) => rule.meta.docs.recommended);

module.exports = [
  { rules: Object.fromEntries(recommended.map(([name]) => [name, "error"])) },
  // The type checker knows the browser's globals, and reports any other name.
  { rules: { "no-undef": "off", eqeqeq: "error", "prefer-const": "error" } },
];
