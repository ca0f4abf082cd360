// Lays the weights out in the flat buffer.
#include "layout.h"

#include <stdexcept>
#include <string>

namespace ctfast {
namespace {

// The upper bounds keep every product of sizes within 64 bits.
void check(const char* name, Index value, Index least, Index most) {
  if (value < least || value > most) {
    throw std::invalid_argument(std::string(name) + " must be from " + std::to_string(least) +
                                " to " + std::to_string(most) + ", not " + std::to_string(value));
  }
}

}  // namespace

Layout::Layout(const std::vector<Index>& widths, Index static_width, Index hidden, Index heads,
               Index layers, Index max_distance, Index context, Index representation)
    : streams(std::ssize(widths)),
      hidden(hidden),
      heads(heads),
      layers(layers),
      max_distance(max_distance),
      context(context) {
  constexpr Index kWidest = 1 << 20, kLongest = 1 << 30;
  check("the number of streams", streams, 2, kMaxStreams);
  for (Index width : widths) check("a stream's width", width, 1, kWidest);
  check("the static width", static_width, 0, kWidest);
  check("hidden", hidden, 2, kWidest);
  check("heads", heads, 1, hidden);
  check("layers", layers, 1, 1 << 10);
  check("max_distance", max_distance, 0, kLongest);
  check("context", context, 1, kLongest);
  check("representation", representation, 1, kWidest);
  if (hidden % heads != 0) throw std::invalid_argument("hidden must be a multiple of heads");

  auto take = [&](Index count) { return (size += count) - count; };
  auto linear = [&](Index outputs, Index inputs) {
    return Linear{take(outputs * inputs), take(outputs), outputs, inputs};
  };
  auto norm = [&] { return Norm{take(hidden), take(hidden)}; };

  key_table = take(table_size());
  value_table = take(table_size());
  for (Index stream = 0; stream < streams; ++stream) embed[stream] = linear(hidden, widths[stream]);
  embed_static = linear(hidden, static_width);
  blocks.resize(layers * streams);
  for (StreamWeights& block : blocks) {
    block.project = linear((1 + 2 * streams) * hidden, hidden);
    block.cross = linear((streams - 1) * hidden, hidden);
    for (Index other = 0; other < streams; ++other) block.reads[other] = norm();
    block.up = linear(4 * hidden, hidden);
    block.down = linear(hidden, 4 * hidden);
    block.out = norm();
  }
  phi = linear(representation, hidden);
}

std::map<std::string, Index> Layout::offsets() const {
  std::map<std::string, Index> found{{"key_table", key_table}, {"value_table", value_table}};
  auto note = [&](const std::string& name, const auto& part) {
    found[name + ".weight"] = part.weight;
    found[name + ".bias"] = part.bias;
  };
  for (Index a = 0; a < streams; ++a) note("embed." + std::to_string(a), embed[a]);
  note("embed_static", embed_static);
  for (Index i = 0; i < std::ssize(blocks); ++i) {
    const std::string name = "blocks." + std::to_string(i);
    note(name + ".project", blocks[i].project);
    note(name + ".cross", blocks[i].cross);
    for (Index b = 0; b < streams; ++b)
      note(name + ".reads." + std::to_string(b), blocks[i].reads[b]);
    note(name + ".up", blocks[i].up);
    note(name + ".down", blocks[i].down);
    note(name + ".out", blocks[i].out);
  }
  note("phi", phi);
  return found;
}

}  // namespace ctfast
