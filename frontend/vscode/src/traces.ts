// Opening a .vtrace describes it and starts to replay it.
import * as path from "node:path";
import * as vscode from "vscode";
import { nameIn } from "../../dashboard/src/format";
import { type Purpose, runFor } from "./command";
import { onDidFail } from "./controllers";
import { plain } from "./notifications";
import { activeSession, debugType, request } from "./protocol";

function page(text: string): string {
  const escaped = text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
  return `<!DOCTYPE html>
    <meta http-equiv="Content-Security-Policy" content="default-src 'none'">
    <pre>${escaped}</pre>`;
}

/** Also with the interpreter and the folder of the launch that left the trace, if there is one. */
function replay(trace: string, { workspaceFolder, configuration }: Purpose): Thenable<boolean> {
  const python = configuration?.python as string | undefined;
  const name = `Replay ${path.basename(trace)}`;
  const launch = { type: debugType, request: "launch", name, trace, python };
  return vscode.debug.startDebugging(workspaceFolder, launch);
}

async function openTrace(uri: vscode.Uri, panel: vscode.WebviewPanel): Promise<void> {
  const purpose = { workspaceFolder: vscode.workspace.getWorkspaceFolder(uri) };
  try {
    panel.webview.html = page(await runFor(purpose, ["replay", "--info", uri.fsPath]));
  } catch (error) {
    // Thrown from here, it would be shown as "an unexpected error".
    panel.webview.html = page((error as Error).message);
    void vscode.window.showErrorMessage(plain((error as Error).message));
    return;
  }
  // Not awaited: the session opens an editor of its own, which waits for this one to resolve.
  void replay(uri.fsPath, purpose);
}

interface PastRun {
  pid: number;
  command: string;
  ending: string;
  finding: string;
  error: string;
  traces: string[];
}

/** "2030-01-31 17:05:09", from a trace's file name. A run may leave one at a stall, and more later. */
function savedAt(file: string): string {
  const named = /.*-rank\d+-(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)-.*/;
  return named.test(file) ? file.replace(named, "$1-$2-$3 $4:$5:$6") : "";
}

function newestFirst(one: string, other: string): number {
  return savedAt(other).localeCompare(savedAt(one));
}

/** "trainers rank 3", from a trace's file name. */
function whose(file: string): string {
  const [, mesh, rank] = /^(.*)-rank(\d+)-/.exec(path.basename(file)) ?? [];
  return mesh ? nameIn(mesh, [Number(rank)]) : path.basename(file);
}

/** That a rank was paused in the debugger is no news once the run is over. */
function outcomeOf({ error, finding, ending }: PastRun): string {
  const found = finding.startsWith("[paused]") ? "" : finding;
  return plain((error || found || ending).split("\n")[0] ?? "");
}

async function pastRuns(purpose: Purpose | undefined, limit: number): Promise<PastRun[]> {
  const text = await runFor(purpose, ["history", "--limit", `${limit}`, "--json"]);
  return (JSON.parse(text) as { runs: PastRun[] }).runs;
}

async function openRecent(): Promise<void> {
  const choices = (await pastRuns(activeSession(), 100)).flatMap((run) =>
    run.traces.sort(newestFirst).map((file) => ({
      file,
      label: whose(file),
      description: `${savedAt(file)}  ${run.command}`,
      detail: outcomeOf(run),
    })),
  );
  const chosen = await vscode.window.showQuickPick(choices, {
    title: "Replay a recent trace",
    placeHolder: choices.length ? "This runs the code in the trace" : "No recent run left a trace",
    matchOnDescription: true,
    matchOnDetail: true,
  });
  if (chosen) {
    await vscode.commands.executeCommand("vscode.open", vscode.Uri.file(chosen.file));
  }
}

async function offerReplay([session, pid]: [vscode.DebugSession, number]): Promise<void> {
  const run = (await pastRuns(session, 10)).find((each) => each.pid === pid);
  const trace = run?.traces.sort(newestFirst)[0];
  if (run && trace) {
    if (await vscode.window.showErrorMessage(outcomeOf(run), `Replay ${whose(trace)}`)) {
      await replay(trace, session);
    }
  }
}

async function jump(): Promise<void> {
  const { messages } = await request("viceroy/messages", {});
  const chosen = await vscode.window.showQuickPick(
    messages.map(({ index, method, current }) => ({
      index,
      label: `${index} ${method}`,
      description: current ? "current" : "",
    })),
    { title: "Jump to the start of a recorded message" },
  );
  if (chosen) {
    await request("viceroy/jump", { index: chosen.index });
  }
}

export function registerTraces(): vscode.Disposable {
  return vscode.Disposable.from(
    vscode.commands.registerCommand("viceroy.openRecentTrace", openRecent),
    vscode.commands.registerCommand("viceroy.jump", jump),
    onDidFail(offerReplay),
    vscode.window.registerCustomEditorProvider(
      "viceroy.trace",
      {
        openCustomDocument: (uri) => ({ uri, dispose: () => undefined }),
        resolveCustomEditor: ({ uri }, panel) => openTrace(uri, panel),
      },
      // Otherwise coming back to the tab would start another replay.
      { webviewOptions: { retainContextWhenHidden: true } },
    ),
  );
}
