// A table's columns, and rules on them. These mirror ctfast/engine/nn/: encodings.py, columns.py
// and regimes.py. A value is a number or a level's code, and NaN if it has not been measured.
#pragma once

#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

#include "layout.h"

namespace ctfast {

// The values that a score or a count can take: a few, or the multiples of some thousandths.
struct Grid {
  double nearest(double x) const {
    if (values.empty()) return tick ? std::nearbyint(x * 1000 / tick) * tick / 1000 : x;
    std::size_t index = 0;
    while (index + 1 < values.size() && !(x <= (values[index + 1] + values[index]) / 2)) ++index;
    return values[index];
  }

  std::vector<double> values;
  double tick;
};

struct Treatment {
  Index classes() const { return levels ? levels : std::ssize(values); }

  // Its `width` inputs.
  void write(float* to, double value) const {
    if (width == 1) *to = levels ? value : (value - centre) / scale;
    for (Index k = 0; width > 1 && k < width; ++k) to[k] = value == k;
  }

  Index width;   // above 1, each level has an input
  Index levels;  // 0 for a dose
  double centre, scale;
  double lowest, highest;      // of the doses given
  std::vector<double> values;  // of a dose that has few
};

struct Outcome {
  enum Kind { kLevel, kChange, kRelative, kBinary };

  bool has_change() const { return kind == kChange || kind == kRelative; }
  Index width() const { return 1 + has_change() + gaps + late; }
  double unit(double level) const {
    return kind == kRelative ? (std::abs(level) + floor) * usual_change : usual_change;
  }

  // The next level, from a head's result.
  double decode(double result, double level) const {
    if (kind == kBinary) return 1 / (1 + std::exp(-result));
    const bool from_level = has_change() && !std::isnan(level);
    const double next = from_level ? level + unit(level) * result : mean + deviation * result;
    return nonnegative && next < 0 ? 0 : next;
  }

  static float bounded(double x) { return std::isnan(x) ? 0 : std::clamp(x, -30.0, 30.0); }

  float level_input(double level) const {
    if (kind == kRelative) return bounded((std::asinh(level / floor) - log_mean) / log_deviation);
    return bounded(((final ? 0 * level : level) - mean) / deviation);
  }

  // Its `width()` inputs, which lie `stride` apart.
  void write(float* to, Index stride, double level, double previous, bool unmeasured) const {
    *to = level_input(level);
    if (has_change()) *(to += stride) = bounded((level - previous) / unit(previous));
    if (gaps) *(to += stride) = unmeasured;
    if (late) *(to += stride) = std::isnan(level);
  }

  int kind;
  double mean, deviation, usual_change, floor, log_mean, log_deviation;
  bool gaps, late, nonnegative, final;
  Grid grid;
};

struct Covariate {
  Index classes() const { return levels ? levels : std::ssize(grid.values); }
  Index remembered() const { return std::max<Index>(levels, 1); }
  Index width() const { return remembered() + flagged; }

  // Its `width()` inputs, for the value last measured.
  void write(float* to, double value, bool unmeasured) const {
    const float z = std::clamp((value - centre) / (kKnee * scale), -kLargest, kLargest);
    if (!levels) *to = std::isnan(value) ? 0 : kKnee * std::asinh(z);
    for (Index k = 0; k < levels; ++k) to[k] = value == k;
    if (flagged) to[remembered()] = unmeasured;
  }

  static constexpr float kKnee = 3;
  static constexpr double kLargest = 10;

  Index levels;  // 0 for a number
  bool flagged;
  double centre, scale;
  Grid grid;
};

// A future's values are those of these columns in turn, and then the static ones.
struct Columns {
  Index changing() const { return treatments.size() + outcomes.size() + covariates.size(); }

  std::vector<Treatment> treatments;
  std::vector<Outcome> outcomes;
  std::vector<Covariate> covariates;
  Index statics;
};

struct Rule {
  // A column; the bound; and whether it holds below the bound, at it, and above it.
  using Comparison = std::tuple<Index, double, bool, bool, bool>;
  using Condition = std::vector<std::vector<Comparison>>;  // an "or" of "and"s

  // value(column) gives a future's values, and after the last of them the number of the step.
  template <class Value>
  double choose(Value value) const {
    auto holds = [&](const Comparison& comparison) {
      const auto [column, bound, below, at, above] = comparison;
      const double x = value(column);
      return (below && x < bound) || (at && x == bound) || (above && x > bound);
    };
    for (std::size_t i = 0; i < conditions.size(); ++i) {
      for (const auto& all : conditions[i]) {
        if (std::ranges::all_of(all, holds)) return choices[i];
      }
    }
    return choices.back();
  }

  std::vector<double> choices;  // one more than the conditions
  std::vector<Condition> conditions;
};

}  // namespace ctfast
