// Colour scales. Each runs from light to dark, so that it reads with any common form of colour blindness.
// A scale has colour(value), and a legend: a list of texts and of gradients.

const LEFT_OUT = [150, 150, 150], NOT_FINITE = [0, 213, 255];
const BLUES = [[255, 255, 255], [158, 202, 225], [49, 130, 189], [8, 48, 107]];
const WITHIN_NOISE = [[255, 255, 255], [200, 215, 230]];
const WRONG = [[255, 230, 140], [250, 150, 50], [205, 50, 30], [110, 0, 30]];
const SIGNED = [[84, 39, 136], [178, 171, 210], [255, 255, 255], [253, 184, 99], [179, 88, 6]];

function blend(stops, share) {
  const place = Math.min(Math.max(share, 0), 1) * (stops.length - 1);
  const below = Math.min(Math.floor(place), stops.length - 2);
  return stops[below].map((low, channel) => low + (stops[below + 1][channel] - low) * (place - below));
}

function colourOf(scale, value) {
  if (Number.isNaN(value)) return LEFT_OUT;
  return Number.isFinite(value) ? scale.colour(value) : NOT_FINITE;
}

function largestFinite(values) {
  return values.reduce((largest, value) => Number.isFinite(value) ? Math.max(largest, Math.abs(value)) : largest, 0);
}

function number(value, digits = 4) {
  if (Number.isNaN(value)) return "left out";
  if (!Number.isFinite(value)) return "not finite";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return value.toExponential(digits - 1);
  return value.toLocaleString("en", { maximumSignificantDigits: digits });
}

// The root keeps small probabilities apart.
const probabilityScale = { colour: value => blend(BLUES, Math.sqrt(Math.max(value, 0))), legend: ["0", BLUES, "1"] };

function differenceScale(reach) {
  return { colour: value => blend(SIGNED, (value / reach + 1) / 2), legend: [number(-reach, 2), SIGNED, number(reach, 2)] };
}

// A gross error is far above the limit everywhere, so the colours go to the range in which the errors differ.
function errorScale(values) {
  const highest = largestFinite(values), lowest = Math.max(1, highest / 30);
  if (highest <= 1) return { colour: value => blend(BLUES, value), legend: ["0", BLUES, "1x"] };
  return {
    colour: value => value <= 1 ? blend(WITHIN_NOISE, value) : blend(WRONG, Math.log(value / lowest) / Math.log(highest / lowest)),
    legend: ["right", WITHIN_NOISE, `    wrong, by ${number(lowest, 2)}x${lowest > 1 ? " or less" : ""}`, WRONG, `${number(highest, 2)}x`],
  };
}
