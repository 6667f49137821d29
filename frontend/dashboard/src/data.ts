// What python/viceroy/ui sends.

export interface Location {
  file: string;
  line: number;
}

export interface Frame extends Location {
  function: string;
  place: string;
  source: string;
  locals?: Record<string, string>;
}

export interface Source {
  label: string;
  library: boolean;
  on_disk: boolean;
  /** False if the file has changed or gone, so that only single lines are known. */
  whole: boolean;
  lines: Record<string, string>;
}

export type Sources = Record<string, Source>;

export interface State {
  name: string;
  colour: string;
  mark: string;
  meaning: string;
}

export interface Finding {
  kind: string;
  mesh: string;
  ranks: number[];
  victims: number[];
  message: string;
  details: string[];
  at: Location | null;
}

/** The lists have an item for each rank. */
export interface Mesh {
  name: string;
  ranks: number[];
  hosts: string[];
  states: string[];
  details: string[];
  cpu: (number | null)[];
}

export interface StackGroup {
  mesh: string;
  ranks: number[];
  state: string;
  kind: string;
  name: string;
  /** Outermost first. */
  frames: Frame[];
}

export interface Collective {
  sequence: number;
  name: string;
  tensors: string;
  step: number;
  wait: number;
  at: Location | null;
}

export interface CollectiveTable {
  mesh: string;
  group: string;
  columns: Collective[];
  rows: { ranks: number[]; cells: string; late: number[] }[];
  ranks_left_out: number;
}

/** Text stands for a number that is not finite. */
export type Measure = number | string | null;

export interface MeshVitals {
  mesh: string;
  ranks: number[];
  steps: number[];
  series: Record<string, Measure[][]>;
  latest: Record<string, Measure[]>;
  odd: { rank: number; series: string; step: number | null; why: string }[];
}

export interface Line {
  mesh: string;
  ranks: number[];
  stream: string;
  text: string;
}

export interface Thread {
  id: string;
  mesh_name: string;
  rank: number;
}

export interface Stop extends Location, Thread {
  serial: number;
  thread_name: string;
  label: string;
  reason: string;
  detail: string;
}

export interface Snapshot {
  command: string;
  controller?: number;
  live: boolean;
  ending: string;
  error: string;
  time: number;
  notes: string[];
  states: State[];
  findings: Finding[];
  meshes: Mesh[];
  stacks: { groups: StackGroup[]; others: StackGroup[]; notes: string[] };
  collectives: CollectiveTable[];
  vitals: MeshVitals[];
  /** Null until the controller has answered. */
  logs: Line[] | null;
  places: Record<string, Location>;
  sources: Sources;
  traces: string[];
  stops: Stop[];
}

export interface RankId {
  mesh: string;
  rank: number;
}
