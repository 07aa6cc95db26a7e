import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";
import ts from "typescript-eslint";

export default defineConfig(
  globalIgnores(["npm/dist", "target", "dist", ".venv", ".tools"]),
  js.configs.recommended,
  { languageOptions: { globals: globals.node } },
  { files: ["examples/demo/public/**"], languageOptions: { globals: globals.browser } },
  { files: ["**/*.{ts,mts}"], extends: [ts.configs.recommended] },
);
