import * as vscode from "vscode";
import { runJson } from "./command";
import { debugType } from "./protocol";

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
    controllers.map(({ pid, command }) => ({ pid, label: command, description: `process ${pid}` })),
    { title: "Which script or kernel?", matchOnDescription: true },
  );
  return chosen?.pid;
}

const debugged = new Map<vscode.DebugSession, number>();
const failed = new vscode.EventEmitter<[vscode.DebugSession, number]>();

/** A launched program has ended with an error: its session, and its process id. */
export const onDidFail = failed.event;

export function sessionOf(controller: number): vscode.DebugSession | undefined {
  return [...debugged].find(([, pid]) => pid === controller)?.[0];
}

/** That of the debug session, or with none, as `chooseController`. */
export async function currentController(): Promise<number | undefined> {
  const session = vscode.debug.activeDebugSession;
  return (session && debugged.get(session)) ?? (await chooseController());
}

interface Sent {
  event?: string;
  body: { systemProcessId: number; exitCode: number };
}

function track(session: vscode.DebugSession): vscode.DebugAdapterTracker {
  let isStoppedByUser = false;
  return {
    onWillReceiveMessage: ({ command }: { command?: string }) => {
      isStoppedByUser ||= command === "disconnect" || command === "terminate";
    },
    onDidSendMessage: ({ event, body }: Sent) => {
      const pid = debugged.get(session);
      if (event === "process") {
        debugged.set(session, body.systemProcessId);
      } else if (event === "exited" && body.exitCode && pid && !isStoppedByUser) {
        failed.fire([session, pid]);
      }
    },
  };
}

export function registerControllers(): vscode.Disposable {
  return vscode.Disposable.from(
    vscode.debug.registerDebugAdapterTrackerFactory(debugType, {
      createDebugAdapterTracker: track,
    }),
    vscode.debug.onDidTerminateDebugSession((session) => debugged.delete(session)),
  );
}
