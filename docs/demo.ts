import { startDemo } from "../examples/demo/server";

startDemo();
