import * as vscode from "vscode";
import { runJson } from "./command";

interface Controller {
  pid: number;
  command: string;
}

/** The process id of the one running script or kernel, or of the one that the user picks. */
export async function chooseController(): Promise<number | undefined> {
  const controllers = await runJson<Controller[]>("ps", "--controllers");
  const [first, second] = controllers;
  if (!first) {
    throw new Error("No Viceroy script or kernel has started any procs on this machine.");
  }
  if (!second) {
    return first.pid;
  }
  const chosen = await vscode.window.showQuickPick(
    controllers.map(({ pid, command }) => ({ pid, label: `${pid}`, description: command })),
    { title: "Which script or kernel?", matchOnDescription: true },
  );
  return chosen?.pid;
}
