#!/usr/bin/env node
// The command line, whose source starts at cli/main.ts.
import runBundle = require("./bundle.cjs");

runBundle("cli");
