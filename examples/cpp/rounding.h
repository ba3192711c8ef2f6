// Lets float code store its results as a 16-bit implementation would.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <string>

namespace example {

constexpr float infinity = std::numeric_limits<float>::infinity();

enum class Precision { float32, float16, bfloat16 };

inline std::optional<Precision> precision_named(const std::string& name) {
  if (name == "float32") return Precision::float32;
  if (name == "float16") return Precision::float16;
  if (name == "bfloat16") return Precision::bfloat16;
  return std::nullopt;
}

// The nearest value that `precision` can hold.
inline float round_to(Precision precision, float x) {
  if (precision == Precision::float32 || x == 0 || !std::isfinite(x)) return x;
  const bool half = precision == Precision::float16;
  const float step = std::ldexp(1.0f, std::max(std::ilogb(x), half ? -14 : -126) - (half ? 10 : 7));
  const float rounded = std::nearbyint(x / step) * step;
  return half && std::abs(rounded) > 65504 ? rounded * infinity : rounded;
}

}  // namespace example
