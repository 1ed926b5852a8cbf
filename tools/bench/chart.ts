// The headline chart: cold starts on the wan link, as SVG.
import { LINKS } from "./catalog.js";
import { cellOf, formatFigure, type Results } from "./results.js";
import { cold, RECORDED_PEERS, UNRECORDED_PEERS } from "./suites/cold.js";

const BARS = [
  { label: "Plain pull", contenders: ["pull"], colour: "#d0d5dd" },
  { label: "Fastest peer, unrecorded", contenders: UNRECORDED_PEERS, colour: "#98a2b3" },
  { label: "Fastest peer, recorded", contenders: RECORDED_PEERS, colour: "#98a2b3" },
  { label: "Lazuli, unrecorded", contenders: ["lazuli"], colour: "#7ea2ee" },
  { label: "Lazuli, recorded", contenders: ["lazuli-recorded"], colour: "#1f4fc4" },
];

const [WIDTH, TOP, ROW, GAP, BAR_LEFT, BAR_WIDTH] = [820, 74, 21, 16, 260, 420];

const text = (x: number, y: number, content: string, attributes = "") =>
  `<text x="${x}" y="${y}" ${attributes}>${content}</text>`;

export function chart(results: Results): string {
  const groups = cold.images
    .map((image) => {
      const { of, best } = cellOf(results, cold, image, "wan");
      const bars = BARS.flatMap((bar) => {
        const id = bar.contenders.find((contender) => of(contender) === best(bar.contenders));
        return id ? [{ ...bar, seconds: of(id), megabytes: of(id, "megabytes") }] : [];
      });
      return { image, bars };
    })
    .filter(({ bars }) => bars.length > 0);
  const longest = Math.max(...groups.flatMap(({ bars }) => bars.map(({ seconds }) => seconds)));

  const { megabits, roundTripMs } = LINKS.wan;
  const parts = [
    text(20, 30, "Seconds from an empty cache to the program's exit", 'font-size="17" font-weight="bold"'),
    text(20, 51, `${megabits} Mbit/s, ${roundTripMs} ms round trip. Shorter is better.`, 'fill="#667085"'),
  ];
  let y = TOP;
  for (const { image, bars } of groups) {
    parts.push(text(20, y + 13, image, 'font-size="15" font-weight="bold"'));
    for (const { label, colour, seconds, megabytes } of bars) {
      const width = Math.round((BAR_WIDTH * seconds) / longest);
      const weight = label.startsWith("Lazuli") ? 'font-weight="bold"' : "";
      const size = `<tspan dx="8" fill="#667085" font-weight="normal">${formatFigure(megabytes)} MB</tspan>`;
      parts.push(
        text(BAR_LEFT - 10, y + 13, label, `text-anchor="end" ${weight}`),
        `<rect x="${BAR_LEFT}" y="${y}" width="${width}" height="${ROW - 4}" rx="2" fill="${colour}"/>`,
        text(BAR_LEFT + width + 8, y + 13, `${formatFigure(seconds)} s${size}`, weight),
      );
      y += ROW;
    }
    y += GAP;
  }
  const style = 'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#101828"';
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${WIDTH}" height="${y}" viewBox="0 0 ${WIDTH} ${y}" ${style}>`,
    '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
    ...parts,
    "</svg>\n",
  ].join("\n");
}
