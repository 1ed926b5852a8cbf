import { defineGroup } from "./command.js";

export default defineGroup({});
