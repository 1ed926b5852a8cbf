import type { Suite } from "../types.js";
import { cold } from "./cold.js";
import { containerd } from "./containerd.js";
import { convert } from "./convert.js";
import { guest } from "./guest.js";
import { heavy } from "./heavy.js";
import { upgrade } from "./upgrade.js";
import { warm } from "./warm.js";

export const SUITES: Suite[] = [cold, containerd, convert, warm, heavy, upgrade, guest];
