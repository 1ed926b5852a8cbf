// The serving process, whose source starts at daemon/server.ts.
import runBundle = require("./bundle.cjs");

runBundle("server");
