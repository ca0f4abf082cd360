#include "prefixes.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace ctfast {
namespace {

int compare(std::initializer_list<Field> fields, Index a, Index b) {
  for (const Field& field : fields) {
    const char *left = field.data + a * field.bytes, *right = field.data + b * field.bytes;
    if (const int sign = std::memcmp(left, right, field.bytes)) return sign;
  }
  return 0;
}

}  // namespace

Prefixes::Prefixes(Index futures, Index horizon, std::initializer_list<Field> origin,
                   std::initializer_list<Field> steps)
    : order(futures), shared(futures, kOtherOrigin) {
  // How many steps two futures share, and the sign of their first difference.
  auto difference = [&](Index a, Index b) -> std::pair<Index, int> {
    if (const int sign = compare(origin, a, b)) return {kOtherOrigin, sign};
    for (Index step = 0; step < horizon; ++step) {
      const int sign = compare(steps, a * horizon + step, b * horizon + step);
      if (sign) return {step, sign};
    }
    return {horizon, 0};
  };
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](Index a, Index b) { return difference(a, b).second < 0; });
  for (Index i = 1; i < futures; ++i) shared[i] = difference(order[i - 1], order[i]).first;
}

}  // namespace ctfast
