import type { JSX } from "preact";
import { useEffect, useState } from "preact/hooks";
import { stateNamed, useActions, useAnswer, useDashboard, useRepeat } from "./context";
import type { Location, Sources, Stop } from "./data";
import { Debugger } from "./debugger";
import { messageOf } from "./format";
import type { Ask } from "./host";
import { Empty, Place, Status } from "./parts";

const STATUS_PAUSE_MS = 300;
/** Whose colour an outcome has. */
const STATE_OF_OUTCOME: Record<string, string> = { reproduced: "hung", completed: "running" };

interface ReplayStatus {
  stops: Stop[];
  result: string | null;
}

interface Result {
  outcome: string;
  text: string;
  frames: (Location & { label: string })[];
  sources: Sources;
}

/** The text, in which each frame opens its source. */
function ResultText({ text, frames, sources }: Result): JSX.Element {
  const linked = (line: string) => {
    const placeOf = (frame: Result["frames"][0]) => `${frame.label}, line ${frame.line}`;
    const frame = frames.find((each) => line.startsWith(`  ${placeOf(each)}, in `));
    return frame
      ? [
          "  ",
          <Place at={frame} sources={sources} text={placeOf(frame)} />,
          line.slice(2 + placeOf(frame).length),
        ]
      : line;
  };
  return <pre>{text.split("\n").map((line) => [linked(line), "\n"])}</pre>;
}

/** Runs the trace to its failure, and goes back one line from there. */
function Replay({ path }: { path: string }): JSX.Element {
  const { host } = useDashboard();
  const [status, setStatus] = useState<ReplayStatus | null>(null);
  const [hasGoneBack, setGoneBack] = useState(false);
  const [failure, setFailure] = useState("");
  const ask: Ask = (method, parameters = {}) =>
    host.ask("in_replay", { path, method, arguments: parameters });
  const fail = (error: unknown) => setStatus({ stops: [], result: messageOf(error) });
  const refresh = () => ask<ReplayStatus>("status").then(setStatus, fail);
  useEffect(() => {
    host.ask<ReplayStatus>("open_replay", { path }).then(setStatus, fail);
    return () => void host.ask("close_replay", { path }).catch(() => undefined);
  }, []);
  const isStopped = !!status?.stops.length;
  useRepeat(refresh, STATUS_PAUSE_MS, !!status && !isStopped && !status.result);
  useEffect(() => {
    if (isStopped && !hasGoneBack) {
      setFailure(status?.stops.find((stop) => stop.reason === "exception")?.detail ?? "");
      const back = ask("move", { stops: [], how: "back" });
      void back.then(refresh, fail).then(() => setGoneBack(true));
    }
  }, [isStopped]);
  if (status?.result) {
    return <pre role="status">{status.result}</pre>;
  }
  const stops = hasGoneBack ? (status?.stops ?? []) : [];
  return (
    <>
      {failure && <p class="error note">It ends with {failure}</p>}
      <Debugger ask={ask} stops={stops} refresh={refresh} whileRunning="Replaying…" isReplay />
    </>
  );
}

function Trace({ path }: { path: string }): JSX.Element {
  const { host, snapshot } = useDashboard();
  const actions = useActions();
  const about = useAnswer(() => host.ask<{ title: string; text: string }>("trace", { path }), []);
  const [result, setResult] = useState<Result | null>(null);
  const [isDebugged, setDebugged] = useState(false);
  const replay = (fix: boolean) => async () => {
    setResult(null);
    setDebugged(false);
    setResult(await host.ask("replay", { path, fix }));
  };
  const { colour } = stateNamed(snapshot, STATE_OF_OUTCOME[result?.outcome ?? ""] ?? "slow");
  return (
    <article class="card" aria-label={`Trace ${path}`}>
      <div class="heading">
        <h2>{about.value?.title ?? "Trace"}</h2>
        <code class="dim">
          {host.kind === "notebook" ? "%" : "viceroy "}replay {path}
        </code>
      </div>
      {about.error && <p class="error">{about.error}</p>}
      {about.value && (
        <details open={!result && !isDebugged}>
          <summary>What it holds</summary>
          <pre>{about.value.text}</pre>
        </details>
      )}
      {host.kind !== "report" && (
        <div class="buttons" role="group" aria-disabled={!!actions.busy}>
          <button onClick={() => actions.run("Replaying", replay(false))}>Replay</button>
          <button
            title="Replay it in the debugger, and go back from its end"
            onClick={() => {
              setResult(null);
              setDebugged(!isDebugged);
            }}
          >
            {isDebugged ? "Close the debugger" : "Step back"}
          </button>
          <button
            title="Replay it with your files and cells as they are now"
            onClick={() => actions.run("Replaying with your edits", replay(true))}
          >
            Try fix
          </button>
          <Status of={actions} />
        </div>
      )}
      {result && (
        <div class="card" role="region" aria-label="Result" style={{ "--tone": colour }}>
          <ResultText {...result} />
        </div>
      )}
      {isDebugged && <Replay path={path} />}
    </article>
  );
}

export function Traces(): JSX.Element {
  const { traces } = useDashboard();
  return (
    <section>
      {traces.toReversed().map((path) => (
        <Trace key={path} path={path} />
      ))}
      {!traces.length && (
        <Empty>There are no traces. A failure saves one, and so does a rank's Save trace.</Empty>
      )}
    </section>
  );
}
