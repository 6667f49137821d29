// The dashboard in a panel. `viceroy ui --stdio` gives its page and answers its requests, so it
// needs no port, and the page is always that of the Viceroy that reads the job.
import { spawn } from "node:child_process";
import { createInterface } from "node:readline";
import * as vscode from "vscode";
import { nameIn } from "../../dashboard/src/format";
import { commandLine, folderOf, runJson } from "./command";
import { currentController, sessionOf } from "./controllers";
import { plain } from "./notifications";
import { debugType, request } from "./protocol";

/** What frontend/dashboard/src/page.ts posts. */
interface Message {
  request?: { id: string };
  open?: { file: string; line: number };
  attach?: { mesh: string; rank: number; controller: number };
}

interface Run {
  folder: string;
  command: string;
  started: number;
  ending: string;
  finding: string;
}

/** The options that name a running job or a past run. It asks only if there is a choice. */
async function chooseJob(): Promise<string[] | undefined> {
  if (vscode.debug.activeDebugSession?.type === debugType) {
    const pid = await currentController();
    return pid === undefined ? undefined : ["--controller", `${pid}`];
  }
  const running = await runJson<{ pid: number; command: string }[]>("ps", "--controllers");
  const items: (vscode.QuickPickItem & { options: string[] })[] = running.map((job) => ({
    label: job.command,
    description: `running, process ${job.pid}`,
    options: ["--controller", `${job.pid}`],
  }));
  if (items.length === 1) {
    return items[0]?.options;
  }
  const { runs } = await runJson<{ runs: Run[] }>("history");
  for (const run of runs.filter((each) => each.ending !== "running")) {
    const description = `${run.ending}, ${new Date(run.started * 1000).toLocaleString()}`;
    const options = ["--from", run.folder];
    items.push({ label: run.command, description, detail: run.finding, options });
  }
  if (!items.length) {
    throw new Error("No Viceroy job is running on this machine, and the history is empty.");
  }
  const chosen = await vscode.window.showQuickPick(items, { title: "Which job?" });
  return chosen?.options;
}

/** Shows the frames of a rank that the dashboard has paused. A job needs only one session. */
async function attachTo({ mesh, rank, controller }: Required<Message>["attach"]): Promise<void> {
  if (!sessionOf(controller)) {
    const name = `Viceroy: ${nameIn(mesh, [rank])}`;
    const ranks = `${mesh} ${rank}`;
    const configuration = { type: debugType, request: "attach", name, controller, ranks };
    await vscode.debug.startDebugging(vscode.workspace.workspaceFolders?.[0], configuration);
  }
  const session = sessionOf(controller);
  const meshes = session ? (await request("viceroy/meshes", {}, session)).meshes : [];
  const paused = meshes
    .filter(({ name }) => name === mesh)
    .flatMap(({ groups }) => groups.flatMap((each) => (each.state === "paused" ? each.ranks : [])))
    .find((each) => each.rank === rank);
  if (paused) {
    await request("viceroy/show", { threadId: paused.threadId }, session);
  }
}

async function act({ open, attach }: Message): Promise<void> {
  if (open) {
    const selection = new vscode.Range(open.line - 1, 0, open.line - 1, 0);
    const viewColumn = vscode.ViewColumn.Beside;
    await vscode.window.showTextDocument(vscode.Uri.file(open.file), { selection, viewColumn });
  }
  if (attach) {
    await attachTo(attach);
  }
}

function showPanel(options: string[]): void {
  const panel = vscode.window.createWebviewPanel(
    "viceroy.dashboard",
    "Viceroy",
    vscode.ViewColumn.Active,
    { enableScripts: true, retainContextWhenHidden: true, localResourceRoots: [] },
  );
  const { webview } = panel;
  const cwd = folderOf()?.fsPath;
  const child = spawn(...commandLine(["ui", "--stdio", ...options]), { cwd });
  const send = (asked: object) => child.stdin.write(`${JSON.stringify(asked)}\n`);
  let complaints = "";
  let isOpen = true;
  const fail = (reason: string) => {
    if (isOpen) {
      panel.dispose();
      void vscode.window.showErrorMessage(`The dashboard has stopped: ${plain(reason)}`);
    }
  };
  child.stderr.on("data", (text) => (complaints = `${complaints}${text}`.slice(-2000)));
  child.stdin.on("error", () => undefined); // "close" says why.
  child.on("error", (error) => fail(error.message));
  child.on("close", (code) => fail(complaints.trim().split("\n").at(-1) || `exit code ${code}`));
  createInterface({ input: child.stdout }).on("line", (line) => {
    const answer = JSON.parse(line) as { id: string; value: string };
    if (isOpen && answer.id === "page") {
      webview.html = answer.value;
    } else if (isOpen) {
      void webview.postMessage(answer);
    }
  });
  webview.onDidReceiveMessage((message: Message) =>
    message.request
      ? send(message.request)
      : act(message).catch((error: Error) => vscode.window.showErrorMessage(plain(error.message))),
  );
  panel.onDidDispose(() => {
    isOpen = false;
    child.stdin.end(); // It then exits, which resumes the ranks that it has paused.
  });
  send({ id: "page", method: "page" });
}

export function registerDashboard(): vscode.Disposable {
  return vscode.commands.registerCommand("viceroy.showDashboard", async () => {
    const options = await chooseJob();
    if (options) {
      showPanel(options);
    }
  });
}
