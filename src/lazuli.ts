#!/usr/bin/env node
// The command line runs from a bundle of cli/main.ts; tools/bundle.js says why.
import { createRequire } from "node:module";

createRequire(import.meta.url)("./cli.cjs");
