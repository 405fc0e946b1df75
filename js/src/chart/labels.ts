/** Labels along an edge that never overlap. */

/**
 * A place for each of some labels, `gap` apart and between `low` and `high`. `wanted` rises.
 * If all fit they are nudged apart; if not, those of lowest priority get no place (NaN).
 */
export function placeLabels(
  wanted: number[],
  priority: number[],
  low: number,
  high: number,
  gap: number,
): number[] {
  const places = wanted.map((at) => Math.min(Math.max(at, low), high));
  if ((wanted.length - 1) * gap <= high - low) {
    for (let i = 1; i < places.length; i++) places[i] = Math.max(places[i], places[i - 1] + gap);
    for (let i = places.length - 1; i >= 0; i--) {
      places[i] = Math.min(places[i], i + 1 < places.length ? places[i + 1] - gap : high);
    }
    return places;
  }
  const taken: number[] = [];
  for (const i of [...places.keys()].sort((a, b) => priority[b] - priority[a])) {
    if (taken.some((at) => Math.abs(at - places[i]) < gap)) places[i] = Number.NaN;
    else taken.push(places[i]);
  }
  return places;
}
