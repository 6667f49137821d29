// The Diagnosis view. It is filled when the job stalls, after an attach, and on request.
import * as vscode from "vscode";
import { nameIn } from "../../dashboard/src/format";
import { runJson } from "./command";
import { currentController } from "./controllers";
import { plain } from "./notifications";
import { debugType, diagnosisEvent, request } from "./protocol";

interface Finding {
  kind: string;
  ranks: number[];
  victims: number[];
  mesh: string;
  message: string;
  /** Blocks of lines, each under a heading. */
  details: string[];
}

interface Diagnosis {
  findings: Finding[];
  notes?: string[];
}

interface Item extends vscode.TreeItem {
  children?: Item[];
}

const { Collapsed, Expanded } = vscode.TreeItemCollapsibleState;
const placePattern = /([\w./-]+\.py):(\d+)(?: \(`(.*?)`\))?/g;
const everything = 1; // The controller's thread, which pauses the whole job.

/** A finding names a file by the end of its path. */
async function openPlace(file: string, line: number): Promise<void> {
  const found = file.startsWith("/")
    ? [vscode.Uri.file(file)]
    : await vscode.workspace.findFiles(`**/${file}`, undefined, 50);
  if (found.length === 0) {
    throw new Error(`${file} is not in this workspace.`);
  }
  const choices = found.map((uri) => ({ uri, label: vscode.workspace.asRelativePath(uri) }));
  const chosen = choices.length > 1 ? await vscode.window.showQuickPick(choices) : choices[0];
  if (chosen) {
    const selection = new vscode.Range(line - 1, 0, line - 1, 0);
    await vscode.window.showTextDocument(chosen.uri, { selection });
  }
}

function opening([, file, line]: RegExpMatchArray): vscode.Command {
  return { command: "viceroy.openPlace", title: "Open", arguments: [file, Number(line)] };
}

function detailItem(block: string): Item {
  const [heading = "", ...lines] = block.split("\n");
  return {
    label: heading.replace(/:$/, ""),
    collapsibleState: lines.length ? Collapsed : undefined,
    children: lines.map((line) => ({
      label: line.trim(),
      command: [...line.matchAll(placePattern)].map(opening)[0],
    })),
  };
}

function findingItem(finding: Finding, index: number): Item {
  const { kind, ranks, victims, mesh, message, details } = finding;
  const places = new Map([...message.matchAll(placePattern)].map((each) => [each[0], each]));
  return {
    label: [ranks.length ? nameIn(mesh, ranks) : mesh, kind.replaceAll("_", " ")].join(": "),
    description: victims.length ? `affects ${nameIn(mesh, victims)}` : undefined,
    tooltip: message,
    iconPath: new vscode.ThemeIcon("error", new vscode.ThemeColor("charts.red")),
    collapsibleState: index === 0 ? Expanded : Collapsed,
    children: [
      ...(index === 0 ? [] : [{ label: plain(message) }]), // The first is above the tree.
      ...[...places.values()].map((place) => ({
        label: `${place[1]}:${place[2]}`,
        description: place[3],
        iconPath: new vscode.ThemeIcon("go-to-file"),
        command: opening(place),
      })),
      ...details.map(detailItem),
    ],
  };
}

export function registerDiagnosis(): vscode.Disposable {
  const changed = new vscode.EventEmitter<void>();
  let items: Item[] = [];
  const view = vscode.window.createTreeView<Item>("viceroy.diagnosis", {
    treeDataProvider: {
      onDidChangeTreeData: changed.event,
      getTreeItem: (item) => item,
      getChildren: (item) => (item ? item.children : items),
    },
  });

  async function fill({ findings, notes = [] }: Diagnosis): Promise<void> {
    items = findings.map(findingItem);
    view.description = `at ${new Date().toLocaleTimeString()}`;
    view.message = plain([findings[0]?.message ?? "No findings.", ...notes].join(" "));
    changed.fire();
    await vscode.commands.executeCommand("setContext", "viceroy.hasDiagnosis", true);
  }

  /** Whoever has paused a rank knows of that. */
  async function alert(diagnosis: Diagnosis): Promise<void> {
    const [first] = diagnosis.findings;
    if (!first || first.kind === "paused") {
      return;
    }
    await fill(diagnosis);
    await vscode.commands.executeCommand("viceroy.diagnosis.focus", { preserveFocus: true });
    const [pause, show] = ["Pause All Ranks", "Show Dashboard"];
    const chosen = await vscode.window.showWarningMessage(plain(first.message), pause, show);
    if (chosen === pause) {
      await request("pause", { threadId: everything });
    } else if (chosen === show) {
      await vscode.commands.executeCommand("viceroy.showDashboard");
    }
  }

  const read = (controller: number) =>
    runJson<Diagnosis>("diagnose", "--controller", `${controller}`);

  async function diagnose(): Promise<void> {
    const controller = await currentController();
    if (controller !== undefined) {
      const options = { location: vscode.ProgressLocation.Window, title: "Diagnosing" };
      await fill(await vscode.window.withProgress(options, () => read(controller)));
      await vscode.commands.executeCommand("viceroy.diagnosis.focus");
    }
  }

  async function started({ type, configuration }: vscode.DebugSession): Promise<void> {
    if (type === debugType) {
      await vscode.commands.executeCommand("setContext", "viceroy.hasDiagnosis", false);
      if (configuration.request === "attach") {
        await alert(await read(configuration.controller as number));
      }
    }
  }

  return vscode.Disposable.from(
    view,
    changed,
    vscode.commands.registerCommand("viceroy.diagnose", diagnose),
    vscode.commands.registerCommand("viceroy.openPlace", openPlace),
    vscode.debug.onDidStartDebugSession(started),
    vscode.debug.onDidReceiveDebugSessionCustomEvent(
      ({ event, body }) => event === diagnosisEvent && alert(body as Diagnosis),
    ),
  );
}
