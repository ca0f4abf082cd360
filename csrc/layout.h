// The network's sizes, and where each weight lies in the flat buffer.
// ctfast/engine/nn/config.py defines that order.
#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <string>
#include <vector>

namespace ctfast {

using Index = std::ptrdiff_t;

constexpr Index kMaxStreams = 3;
constexpr Index kCovariates = 2;  // the streams are treatments, outcomes, covariates

// Offsets into the flat buffer. The weight is [outputs, inputs].
struct Linear {
  Index weight, bias, outputs, inputs;
};

struct Norm {
  Index weight, bias;
};

// One stream's share of one block.
struct StreamWeights {
  Linear project;  // its own query, then a key and a value for each stream that reads it
  Linear cross;    // a query for each other stream
  std::array<Norm, kMaxStreams> reads;
  Linear up, down;
  Norm out;
};

struct Layout {
  Layout(const std::vector<Index>& widths, Index static_width, Index hidden, Index heads,
         Index layers, Index max_distance, Index context, Index representation);

  Index head_width() const { return hidden / heads; }
  Index table_size() const { return (max_distance + 1) * head_width(); }
  // Floats that a step leaves in a cache: [layers, streams, readers, key or value, hidden].
  Index cached() const { return layers * streams * streams * 2 * hidden; }
  const StreamWeights& block(Index layer, Index stream) const {
    return blocks[layer * streams + stream];
  }
  // Where each weight and bias begins, by its name here, for the test against that definition.
  std::map<std::string, Index> offsets() const;

  Index streams, hidden, heads, layers, max_distance, context;
  Index key_table, value_table;
  std::array<Linear, kMaxStreams> embed{};
  Linear embed_static;
  std::vector<StreamWeights> blocks;
  Linear phi;
  Index size = 0;
};

}  // namespace ctfast
