// The requests that Viceroy adds to the Debug Adapter Protocol. docs/vscode.md describes them.
import * as vscode from "vscode";

export const debugType = "viceroy";
export const changedEvent = "viceroy/changed";
export const diagnosisEvent = "viceroy/diagnosis";

export type Stepping = "group" | "rank";

export interface Rank {
  rank: number;
  threadId: number;
  coordinates: string;
}

/** Ranks of one mesh that are in the same state, at the same place. */
export interface RankGroup {
  /** These two are those of `viceroy._views.states`. */
  state: string;
  tone: string;
  detail: string;
  label: string;
  ranks: Rank[];
}

export interface Mesh {
  name: string;
  className: string;
  shape: string;
  threadId: number;
  groups: RankGroup[];
}

/** One that was set from a notebook, the command line or another editor. */
export interface OtherBreakpoint {
  place: string;
  mesh: string;
  ranks: string;
  condition: string;
}

export interface Overview {
  meshes: Mesh[];
  otherBreakpoints: OtherBreakpoint[];
}

export interface Settings {
  ranks: string;
  stepping: Stepping;
}

export interface RecordedMessage {
  index: number;
  method: string;
  current: boolean;
}

interface Requests {
  "viceroy/meshes": [object, Overview];
  "viceroy/configure": [Partial<Settings>, Settings];
  "viceroy/show": [{ threadId: number }, undefined];
  "viceroy/messages": [object, { messages: RecordedMessage[] }];
  "viceroy/jump": [{ index: number }, undefined];
  pause: [{ threadId: number; singleThread?: boolean }, undefined];
}

export function activeSession(): vscode.DebugSession | undefined {
  const session = vscode.debug.activeDebugSession;
  return session?.type === debugType ? session : undefined;
}

export async function request<Name extends keyof Requests>(
  name: Name,
  args: Requests[Name][0],
  session = activeSession(),
): Promise<Requests[Name][1]> {
  if (!session) {
    throw new Error("Start a Viceroy debug session first.");
  }
  return (await session.customRequest(name, args)) as Requests[Name][1];
}
