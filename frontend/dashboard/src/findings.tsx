import type { JSX } from "preact";
import { stateNamed, useDashboard } from "./context";
import type { Finding } from "./data";
import { count } from "./format";
import { Excerpt, Place, Prose, Ranks } from "./parts";

/** Whose colour a kind of finding has. Any other is a fault. */
const STATE_OF_KIND: Record<string, string> = { straggler: "slow", paused: "paused" };

function Card({ finding, isFirst }: { finding: Finding; isFirst: boolean }): JSX.Element {
  const { snapshot, stops, showTab } = useDashboard();
  const { kind, mesh, ranks, victims, at } = finding;
  const source = at && snapshot.sources[at.file];
  const { colour } = stateNamed(snapshot, STATE_OF_KIND[kind] ?? "hung");
  return (
    <article class="card" style={{ "--tone": colour }} aria-label={`Finding: ${kind}`}>
      <div class="heading">
        <span class="badge">{kind}</span>
        {ranks.length > 0 && (
          <h2>
            <Ranks mesh={mesh} ranks={ranks} />
          </h2>
        )}
        {victims.length > 0 && (
          <span class="dim">
            affects <Ranks mesh={mesh} ranks={victims} />
          </span>
        )}
        {kind === "paused" && stops.length > 0 && (
          <button class="end" onClick={() => showTab("Debugger")}>
            Open the debugger
          </button>
        )}
      </div>
      <p class="message">
        <Prose text={finding.message} />
      </p>
      {isFirst && at && source && (
        <figure>
          <figcaption>
            <Place at={at} />
          </figcaption>
          <Excerpt source={source} line={at.line} reach={2} />
        </figure>
      )}
      {finding.details.map((block, index) => {
        const [heading = "", ...lines] = block.split("\n");
        const isMoot = !snapshot.live && heading.startsWith("To recover");
        return (
          <details open={isFirst && index === 0 && lines.length <= 8 && !isMoot}>
            <summary>{heading.replace(/:$/, "")}</summary>
            <pre>
              <Prose text={lines.join("\n")} isCode />
            </pre>
          </details>
        );
      })}
    </article>
  );
}

function ShowTraces(): JSX.Element | null {
  const { traces, showTab } = useDashboard();
  return traces.length ? (
    <button class="end" onClick={() => showTab("Traces")}>
      Show traces
    </button>
  ) : null;
}

function LastError({ isOpen }: { isOpen: boolean }): JSX.Element {
  const { snapshot } = useDashboard();
  const lines = snapshot.error.split("\n");
  const summary = lines.find((line) => /\bon ranks? \d/i.test(line)) ?? lines[0];
  const tone = { "--tone": stateNamed(snapshot, "failed").colour };
  return (
    <article class="card" style={tone} aria-label="The last error">
      <div class="heading">
        <h2 class="fills">{summary}</h2>
        <ShowTraces />
      </div>
      <details open={isOpen}>
        <summary>The whole error</summary>
        <pre>{snapshot.error}</pre>
      </details>
    </article>
  );
}

export function Findings(): JSX.Element {
  const { snapshot } = useDashboard();
  const failed = snapshot.meshes
    .map(({ name, ranks, states }) => ({
      name,
      ranks: ranks.filter((_, at) => states[at] === "failed"),
    }))
    .filter((mesh) => mesh.ranks.length);
  const total = snapshot.meshes.reduce((sum, mesh) => sum + mesh.ranks.length, 0);
  const tone = (state: string) => ({ "--tone": stateNamed(snapshot, state).colour });
  // Where a rank has raised, that its peers wait for it is only the effect.
  const first = snapshot.findings[0];
  const isCause = failed.some(
    ({ name, ranks }) => name === first?.mesh && first.ranks.some((rank) => ranks.includes(rank)),
  );
  return (
    <section aria-label="Findings">
      {snapshot.error && isCause && <LastError isOpen={false} />}
      {snapshot.findings.map((finding, index) => (
        <Card finding={finding} isFirst={index === 0} />
      ))}
      {snapshot.error && !isCause && <LastError isOpen={!first} />}
      {!snapshot.findings.length && !snapshot.error && (
        <article class="card" style={tone(failed.length ? "failed" : total ? "running" : "idle")}>
          <h2>{total ? `No findings in ${count(total, "rank")}` : "There are no ranks"}</h2>
          {failed.map(({ name, ranks }) => (
            <p>
              The last call raised an error on <Ranks mesh={name} ranks={ranks} />. <ShowTraces />
            </p>
          ))}
        </article>
      )}
      {snapshot.notes.map((note) => (
        <p class="dim note">{note}</p>
      ))}
    </section>
  );
}
