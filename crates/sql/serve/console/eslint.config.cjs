// CommonJS, so that NODE_PATH can point at packages outside the checkout.
const js = require("@eslint/js");

module.exports = [
  js.configs.recommended,
  // The type checker knows the browser's globals, and reports any other name.
  { rules: { "no-undef": "off", eqeqeq: "error", "prefer-const": "error" } },
];
